#include "model/run/load.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "model/blocks/activations.h"
#include "model/blocks/attention.h"
#include "model/blocks/latent.h"
#include "model/parallel/shard.h"

// Enough rows to keep the head's product efficient, at a megabyte of logits each.
enum { SAMPLE_ROW_LIMIT = 256 };

// The most that each use may take of the memory that the weights leave, as a divisor. With these,
// Gemma 4 26B in NVFP4 keeps its head's 8-bit copy and steps of 2,048 tokens on a card of 24 GB.
enum {
  SCAN_SHARE = 5,
  TOWER_SHARE = 3,
  STEP_SHARE = 4,
  USUAL_SLOT_SHARE = 32,
  LEAST_SLOT_SHARE = 8
};

// In smaller steps a GPU spends most of its time on reading the experts.
enum { LEAST_STEP_TOKENS = 512 };

// A GPU's driver rounds each large allocation up to these.
enum { DRIVER_PAGE_BYTES = 2 << 20 };

// The target's and the drafter's.
enum { MODEL_LIMIT = 2 };

typedef struct {
  loaded_model *loaded;
  backend *device;
  const runner_options *options;
  int model_count;
  model_description *models[MODEL_LIMIT];
  int state_count;
  state_spec *states;

  // The weights that have their memory, and have yet to be read into it.
  ARRAY(matrix *) matrices;
  ARRAY(vector *) vectors;
} load;

// The bytes that may still be taken.
static size_t bytes_left(const load *self) {
  backend *device = self->device;
  size_t free_bytes = device->free_bytes(device), cap_bytes = self->options->memory_bytes;
  if (!cap_bytes) return free_bytes;
  return MIN(free_bytes,
             cap_bytes - MIN(cap_bytes, device->used_bytes(device) + device->driver_bytes));
}

// ---- Weights

typedef ARRAY(expert_banks) bank_list;

static bank_list list_banks(const model_description *model) {
  bank_list layers = {0};
  block_matrix_list all = list_block_matrices(model);
  for (const block_matrix *each = all.items; each < all.items + all.count; each++) {
    if (!each->is_bank) continue;
    if (layers.count && layers.items[layers.count - 1].routing == each->routing) {
      layers.items[layers.count - 1].banks[1] = each->weights;
    } else {
      ARRAY_PUSH(&layers, (expert_banks){each->routing, {each->weights}});
    }
  }
  free(all.items);
  return layers;
}

// About what a model's weights will take on the device.
static size_t resident_bytes(const model_description *model, size_t expert_bytes) {
  bank_list layers = list_banks(model);
  size_t bank_bytes = 0;
  for (size_t i = 0; i < layers.count; i++) {
    bank_bytes += matrix_bytes(layers.items[i].banks[0]) + matrix_bytes(layers.items[i].banks[1]);
  }
  free(layers.items);
  return model_bytes(model) - (expert_bytes ? bank_bytes - MIN(bank_bytes, expert_bytes) : 0);
}

static bool is_among(const bank_list *layers, const matrix *weights) {
  for (const expert_banks *each = layers->items; each < layers->items + layers->count; each++) {
    if (each->banks[0] == weights || each->banks[1] == weights) return true;
  }
  return false;
}

static status offload_experts(backend *device, const bank_list *layers, size_t expert_bytes) {
  if (!device->place_offloaded) {
    return failure(STATUS_INVALID_ARGUMENT, "only a GPU can leave experts in host memory, not %s",
                   device->name);
  }
  return device->place_offloaded(device, layers->items, (int)layers->count, expert_bytes);
}

static status place_weights(load *self, model_description *model, size_t expert_bytes) {
  backend *device = self->device;
  bank_list offloaded = expert_bytes ? list_banks(model) : (bank_list){0};
  status result = expert_bytes ? offload_experts(device, &offloaded, expert_bytes) : ok();
  size_t first = self->matrices.count;
  for (int i = 0; i < model->matrix_count; i++) {
    if (!is_among(&offloaded, model->matrices[i])) ARRAY_PUSH(&self->matrices, model->matrices[i]);
  }
  free(offloaded.items);
  TRY(result);
  TRY(device->place(device, self->matrices.items + first, (int)(self->matrices.count - first)));
  for (int i = 0; i < model->vector_count; i++) {
    vector *weights = model->vectors[i];
    TRY(device->allocate(device, weights->length * sizeof(float), (void **)&weights->placed));
    ARRAY_PUSH(&self->vectors, weights);
  }
  return ok();
}

static status place_models(load *self, model_description *target) {
  loaded_model *loaded = self->loaded;
  const drafter *guesser = loaded->program.drafter;
  model_description *draft = guesser ? guesser->model : NULL;
  size_t weight_bytes =
      resident_bytes(target, self->options->expert_bytes) + (draft ? model_bytes(draft) : 0);
  size_t left_bytes = bytes_left(self);
  size_t scan_bytes = (left_bytes - MIN(left_bytes, weight_bytes)) / SCAN_SHARE;
  TRY(head_create(target, self->options->head, self->device->scans_faster ? scan_bytes : 0,
                  &loaded->head));
  loaded->program.target = self->models[self->model_count++] = head_model(loaded->head);
  TRY(place_weights(self, self->models[0], self->options->expert_bytes));
  if (!draft) return ok();
  return place_weights(self, self->models[self->model_count++] = draft, 0);
}

// ---- States and their pools

static status find_pools(load *self) {
  runner_capacity *capacity = &self->loaded->capacity;
  capacity->kv_item_bytes = self->options->fp8_cache ? 1 : (int)self->device->operand_bytes;
  self->state_count = self->models[self->model_count - 1]->state_count;
  self->states = NEW_ARRAY(state_spec, self->state_count);
  for (int i = 0; i < self->model_count; i++) {
    list_states(self->models[i], capacity->kv_item_bytes, self->states);
  }
  TRY(kv_find_pools(self->states, self->state_count, capacity));
  placed_state *placed = self->loaded->program.shared.states =
      NEW_ARRAY(placed_state, self->state_count);
  for (int i = 0, pieces = 0; i < self->state_count; i++) {
    const state_spec *state = &self->states[i];
    placed[i] = (placed_state){kv_pool_of(capacity, state), state->unit_bytes, NULL, pieces};
    if (state->kind == STATE_RECURRENT) pieces += (int)(state->unit_bytes / PIECE_BYTES);
  }
  return ok();
}

// The arrays that also hold recurrent states lie end to end.
static status allocate_states(load *self) {
  backend *device = self->device;
  const runner_capacity *capacity = &self->loaded->capacity;
  recording *shared = &self->loaded->program.shared;
  piece_memory *pieces = &shared->pieces;
  if (capacity->state_pages) {
    *pieces = kv_piece_shape(self->states, self->state_count);
    pieces->layer_bytes =
        (size_t)capacity->pools[capacity->state_pool].page_count * pieces->unit_bytes;
    TRY(device->allocate(device, pieces->layers * pieces->layer_bytes, (void **)&pieces->start));
  }
  for (int i = 0, layers = 0; i < self->state_count; i++) {
    placed_state *state = &shared->states[i];
    if (kv_holds_pieces(pieces, &self->states[i])) {
      state->memory = pieces->start + layers++ * pieces->layer_bytes;
    } else if (state->pool != NO_POOL) {
      TRY(device->allocate(device, capacity->pools[state->pool].page_count * state->unit_bytes,
                           &state->memory));
    }
  }
  return ok();
}

static status allocate_pools(load *self) {
  loaded_model *loaded = self->loaded;
  backend *device = self->device;
  runner_capacity *capacity = &loaded->capacity;
  if (self->options->memory_bytes && !bytes_left(self)) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "the weights and working memory take %.3g GB, more than the %.3g GB allowed",
                   1e-9 * (device->used_bytes(device) + device->driver_bytes),
                   1e-9 * self->options->memory_bytes);
  }

  // The batch's page tables grow with the context, so the longest possible one bounds them.
  int model_context = self->models[0]->context;
  size_t left_bytes = bytes_left(self);
  if (device->driver_bytes) {
    left_bytes -= MIN(left_bytes, (self->state_count + 1) * (size_t)DRIVER_PAGE_BYTES);
  }
  TRY(kv_plan(model_context, &(runner_options){0}, left_bytes, capacity));
  left_bytes -= MIN(left_bytes, batch_bytes_limit(capacity));
  TRY(kv_plan(model_context, self->options, left_bytes, capacity));
  TRY(device->allocate(device, batch_bytes_limit(capacity), (void **)&loaded->batch_arrays));
  return allocate_states(self);
}

// ---- The vision tower

// Whether a context that the user asked for still fits, as it takes priority over the tower. Steps
// and slots have yet to take their shares of `left_bytes`.
static bool leaves_context(const load *self, size_t left_bytes) {
  const runner_options *options = self->options;
  runner_capacity trial = self->loaded->capacity;
  trial.slots = 1;
  trial.step_tokens = options->step_tokens ? options->step_tokens : LEAST_STEP_TOKENS;
  left_bytes -= left_bytes / STEP_SHARE + left_bytes / LEAST_SLOT_SHARE;
  return !options->context ||
         kv_plan(self->models[0]->context, options, left_bytes, &trial).code == STATUS_OK;
}

static status load_tower(load *self, vision_tower *tower) {
  loaded_model *loaded = self->loaded;
  size_t left_bytes = bytes_left(self), size_bytes = image_encoder_bytes(tower, self->device);
  if (size_bytes > left_bytes / TOWER_SHARE || !leaves_context(self, left_bytes - size_bytes)) {
    log_warning(
        "serving text only: images would take %.3g GB of the %.3g GB that the weights leave on %s",
        1e-9 * size_bytes, 1e-9 * left_bytes, self->device->name);
    return ok();
  }
  TRY(place_weights(self, &tower->model, 0));
  TRY(image_encoder_create(tower, self->device, &loaded->encoder, &loaded->capacity.images));
  loaded->program.shared.encoded_images = image_encoder_cache(loaded->encoder);
  return ok();
}

// ---- Working memory

// The device memory for one slot: its cursor, token counts, biases and masks.
static size_t slot_bytes(const runner_capacity *capacity) {
  size_t vocabulary = capacity->vocabulary;
  return sizeof(slot_cursor) + vocabulary * (sizeof(uint32_t) + sizeof(float)) +
         (1 + capacity->draft_limit) * MASK_WORDS(vocabulary) * sizeof(uint32_t);
}

static int choose_slots(const load *self) {
  const runner_options *options = self->options;
  if (options->slots) return options->slots;
  size_t affordable = bytes_left(self) / slot_bytes(&self->loaded->capacity);
  size_t step_tokens = options->step_tokens ? options->step_tokens : self->device->step_tokens;
  size_t usual = MIN(MIN(affordable / USUAL_SLOT_SHARE, MOST_USUAL_SLOTS), step_tokens);
  return (int)MAX(usual, MAX(MIN(affordable / LEAST_SLOT_SHARE, LEAST_USUAL_SLOTS), 1));
}

// A step of `rows`, in which every row has an output. No step of as many needs more memory.
static step_shape shape_of(const load *self, int sequences, int rows) {
  const loaded_model *loaded = self->loaded;
  int each = rows / sequences;
  step_shape shape = {
      .work = {.token_count = rows,
               .decode_count = each == 1 ? rows : 0,
               .query_block_count = each == 1 ? 0 : sequences * DIVIDE_UP(each, QUERY_BLOCK_TOKENS),
               .longest_query_block = MIN(each, QUERY_BLOCK_TOKENS),
               .sequence_count = sequences,
               .output_count = rows,
               .filters = FILTER_TOP_K | FILTER_TOP_P | FILTER_TOP_P_ALONE},
      .refines = loaded->program.target->head_scan && rows <= REFINE_OUTPUT_LIMIT,
      .draft_count = loaded->capacity.draft_limit,
  };
  if (loaded->batch_arrays) batch_locate(&shape.work, loaded->batch_arrays);
  return shape;
}

// Records the largest step with no memory behind it, and returns the bytes that it would need.
static size_t measure_step(load *self, step_shape *largest) {
  const runner_capacity *capacity = &self->loaded->capacity;
  recording *shared = &self->loaded->program.shared;
  for (uintptr_t i = 0; i < ARENA_COUNT; i++) shared->arenas[i] = (arena){.start = (i + 1) << 44};
  shared->sample_rows = MIN(capacity->step_tokens, SAMPLE_ROW_LIMIT);
  *largest = shape_of(self, 1, capacity->step_tokens);
  largest->work.sequence_count = capacity->slots;
  program_record(&self->loaded->program, largest);
  size_t size_bytes =
      self->device->reserve_bytes(self->device, shared->ops.items, (int)shared->ops.count);
  for (int i = 0; i < ARENA_COUNT; i++) size_bytes += shared->arenas[i].peak_bytes;
  return size_bytes + kv_queued_bytes(capacity);
}

// Sets the size of a step, and leaves the largest one recorded.
static void choose_step_tokens(load *self, step_shape *largest) {
  runner_capacity *capacity = &self->loaded->capacity;
  int asked = self->options->step_tokens;
  size_t allowed_bytes = bytes_left(self) / STEP_SHARE;
  for (int tokens = MAX(asked ? asked : self->device->step_tokens, capacity->slots);; tokens /= 2) {
    capacity->step_tokens = tokens + image_reserved_tokens(&capacity->images);
    if (measure_step(self, largest) <= allowed_bytes || asked) return;
    if (tokens / 2 < MAX(LEAST_STEP_TOKENS, capacity->slots)) return;
  }
}

static status allocate_slot_tables(backend *device, const runner_capacity *capacity,
                                   slot_tables *out) {
  size_t slots = capacity->slots, vocabulary = capacity->vocabulary;
  size_t mask_words = (size_t)mask_row_of(capacity, capacity->slots, 0) * MASK_WORDS(vocabulary);
  TRY(device->allocate(device, slots * sizeof(slot_cursor), (void **)&out->cursors));
  TRY(device->allocate(device, slots * vocabulary * sizeof(uint32_t), (void **)&out->token_counts));
  TRY(device->allocate(device, slots * vocabulary * sizeof(float), (void **)&out->biases));
  TRY(device->allocate(device, mask_words * sizeof(uint32_t), (void **)&out->masks));
  device->fill(device, out->cursors, 0, slots * sizeof(slot_cursor));  // Any draft is then a token.
  return ok();
}

static status reserve_recorded(backend *device, const recording *shared) {
  return device->reserve(device, shared->ops.items, (int)shared->ops.count);
}

static status allocate_working_memory(load *self) {
  backend *device = self->device;
  runner_capacity *capacity = &self->loaded->capacity;
  recording *shared = &self->loaded->program.shared;
  capacity->slots = choose_slots(self);
  TRY(allocate_slot_tables(device, capacity, &shared->slots));
  step_shape shape;
  choose_step_tokens(self, &shape);
  TRY(reserve_recorded(device, shared));
  shape = shape_of(self, 1, 1);  // Only small steps refine the head.
  program_record(&self->loaded->program, &shape);
  TRY(reserve_recorded(device, shared));
  image_encoder *encoder = self->loaded->encoder;
  if (encoder)
    TRY(image_encoder_reserve(encoder, capacity->step_tokens, shared, &capacity->images));
  for (arena *each = shared->arenas; each < shared->arenas + ARENA_COUNT; each++) {
    void *memory;
    TRY(device->allocate(device, each->peak_bytes, &memory));
    each->start = (uintptr_t)memory;
  }
  return device->allocate(device, result_limit(capacity) * sizeof(step_output),
                          (void **)&shared->results);
}

static void load_kernels_of(load *self, int sequences, int rows, int outputs) {
  program *all = &self->loaded->program;
  step_shape shape = shape_of(self, sequences, rows);
  shape.work.output_count = MIN(outputs, all->shared.sample_rows);
  program_record(all, &shape);
  self->device->load_kernels(self->device, all->shared.ops.items, (int)all->shared.ops.count);
}

// Decode and prefill steps of each order of size, which between them use every kernel.
static void load_kernels(load *self) {
  const runner_capacity *capacity = &self->loaded->capacity;
  for (int rows = 1; rows < 4 * capacity->slots; rows *= 4) {
    int streams = MIN(rows, capacity->slots);
    load_kernels_of(self, streams, streams, streams);
  }
  for (int rows = 2; rows < 4 * capacity->step_tokens; rows *= 4) {
    load_kernels_of(self, 1, MIN(rows, capacity->step_tokens), MIN(rows, capacity->step_tokens));
  }
  load_kernels_of(self, 1, MIN(2, capacity->step_tokens), 1);  // with a row that has no output
  image_encoder *encoder = self->loaded->encoder;
  if (encoder) image_encoder_load_kernels(encoder, &self->loaded->program.shared);
}

// What needs no weights, and takes about as long as reading them.
static status prepare_steps(void *context) {
  load *self = context;
  backend *device = self->device;
  const runner_capacity *capacity = &self->loaded->capacity;
  load_kernels(self);
  for (int i = 0; i < capacity->queue_depth; i++) {
    queue_entry *entry = &self->loaded->queue[i];
    TRY(device->allocate_host(device, batch_bytes_limit(capacity), (void **)&entry->arrays));
    TRY(device->allocate_host(device, result_limit(capacity) * sizeof(step_output),
                              (void **)&entry->outputs));
  }
  return ok();
}

// Vectors come last, since some are made as matrices are read.
static status read_weights(load *self) {
  backend *device = self->device;
  TRY(device->finish_placing(device, self->matrices.items, (int)self->matrices.count, prepare_steps,
                             self));
  for (size_t i = 0; i < self->vectors.count; i++) {
    const vector *weights = self->vectors.items[i];
    device->upload(device, (void *)weights->placed, weights->values,
                   weights->length * sizeof(float));
  }
  return ok();
}

// All ranks must call this together. They reduce whatever their buffers happen to hold.
static status time_collectives(load *self) {
  enum { WARM_UP = 4, TIMED = 32 };
  const uint64_t graph_key = UINT64_MAX;  // which is no step's
  step_shape shape = shape_of(self, 1, 1);
  shape.work.filters = shape.draft_count = 0;
  program_record(&self->loaded->program, &shape);
  op_list *ops = &self->loaded->program.shared.ops;
  int calls = 0;
  for (size_t i = 0; i < ops->count; i++) {
    op_kind kind = ops->items[i].kind;
    bool is_collective = kind == OP_ALL_REDUCE || kind == OP_ALL_GATHER || kind == OP_ALL_TO_ALL;
    if (is_collective) ops->items[calls++] = ops->items[i];
  }
  backend *device = self->device;
  for (int i = 0; i < WARM_UP; i++) device->run(device, ops->items, calls, graph_key);
  TRY(backend_finish(device));
  double start = clock_seconds();
  for (int i = 0; i < TIMED; i++) device->run(device, ops->items, calls, graph_key);
  TRY(backend_finish(device));
  self->loaded->collective_time = (collective_time){calls, (clock_seconds() - start) / TIMED};
  return ok();
}

static status load_all(load *self, model_description *model, vision_tower *tower) {
  loaded_model *loaded = self->loaded;
  backend *device = self->device;
  if (self->options->fp8_cache) {
    TRY(attention_check_fp8_cache(model));
    TRY(latent_check_fp8_cache(model));
  }
  choose_activations(model, self->options->activations);
  collectives *peers = loaded->others.peers;
  if (peers) {
    TRY(shard_create(model, peers->rank, peers->ranks, &loaded->share));
    model = loaded->share;
    drafter *guesser = loaded->program.drafter;
    if (guesser && guesser->shard) TRY(guesser->shard(guesser, model, peers->rank, peers->ranks));
    loaded->program.shared.others = &loaded->others;
    TRY(device->allocate_host(device, 1, (void **)&loaded->others.pulse));
    *loaded->others.pulse = 0;
  }
  TRY(place_models(self, model));
  TRY(find_pools(self));
  if (tower) TRY(load_tower(self, tower));
  TRY(allocate_working_memory(self));
  TRY(allocate_pools(self));
  TRY(read_weights(self));
  if (peers && self->options->times_collectives) TRY(time_collectives(self));
  return backend_finish(device);
}

static void plan_drafts(loaded_model *self, const runner_options *options) {
  const drafter *guesser = self->program.drafter;
  runner_capacity *capacity = &self->capacity;
  capacity->draft_limit = guesser->draft_limit;
  if (options->draft_limit) capacity->draft_limit = MIN(guesser->draft_limit, options->draft_limit);
  capacity->draft_sequences = guesser->sequence_limit;
  capacity->drafter_stores = guesser->stores;
  capacity->draft_costs = guesser->costs;
  capacity->draft_costs.ignored = options->forced_gain > 0;
  // With offloaded experts no row is free: each further one waits for its own experts.
  capacity->draft_costs.balanced_rows = options->expert_bytes ? 1 : self->device->balanced_rows;
}

status load_model(loaded_model *self, backend *device, model_description *model,
                  const runner_parts *parts, const runner_options *options) {
  self->device = device;
  self->others.peers = parts->peers;
  self->capacity = (runner_capacity){
      .vocabulary = model->vocabulary,
      .queue_depth = device->queue_depth,
  };
  self->program = (program){
      .shared = {.operand_bytes = device->operand_bytes, .fp8_cache = options->fp8_cache},
      .drafter = parts->drafter,
      .forced_gain = options->forced_gain,
  };
  if (parts->drafter) plan_drafts(self, options);
  int most_rows = 1 + self->capacity.draft_limit;
  if (options->forced_gain && !(options->forced_gain >= 1 && options->forced_gain <= most_rows)) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "a forced gain must be from 1 to %d, one more than the drafts", most_rows);
  }
  load work = {self, device, .options = options};
  status result = load_all(&work, model, parts->tower);
  free(work.states);
  free(work.matrices.items);
  free(work.vectors.items);
  return result;
}

void loaded_model_deinit(loaded_model *self) {
  image_encoder_destroy(self->encoder);
  head_destroy(self->head);
  shard_destroy(self->share);
  free(self->program.shared.ops.items);
  free(self->program.shared.states);
}
