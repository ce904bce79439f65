#include "model/run/runner.h"

#include <assert.h>
#include <string.h>

#include "base/numbers.h"
#include "model/run/host_copier.h"
#include "model/run/load.h"
#include "model/state/host_plan.h"

struct runner {
  loaded_model loaded;
  step_shape shape;      // of the newest step
  bool holds_outputs;    // The newest step's head and samples are held back until its masks come.
  int32_t *mask_counts;  // of each slot, as its cursor has it
  _Atomic uint64_t submitted;
  _Atomic uint64_t collected;
  host_copier *copier;  // NULL without a host tier
  runner_relay *relay;
  void *relay_context;
};

status runner_create(backend *device, model_description *model, const runner_options *options,
                     runner **out) {
  return runner_create_with(device, model, &(runner_parts){0}, options, out);
}

status runner_create_with(backend *device, model_description *model, const runner_parts *parts,
                          const runner_options *options, runner **out) {
  runner *self = NEW(runner);
  status result = load_model(&self->loaded, device, model, parts, options);
  if (result.code == STATUS_OK) {
    self->mask_counts = NEW_ARRAY(int32_t, self->loaded.capacity.slots);
  } else {
    runner_destroy(self);
    self = NULL;
  }
  *out = self;
  return result;
}

void runner_destroy(runner *self) {
  if (!self) return;
  host_copier_destroy(self->copier);
  loaded_model_deinit(&self->loaded);
  free(self->mask_counts);
  free(self);
}

const runner_capacity *runner_get_capacity(const runner *self) {
  return &self->loaded.capacity;
}

// ---- Commands, as every rank carries them out

static void upload_history(runner *self, int slot, const int32_t *tokens, int count,
                           int generated_from) {
  backend *device = self->loaded.device;
  size_t vocabulary = self->loaded.capacity.vocabulary;
  uint32_t *counts = NEW_ARRAY(uint32_t, vocabulary);
  for (int i = 0; i < generated_from; i++) counts[tokens[i]] = SEEN_PROMPT;
  for (int i = generated_from; i < count; i++) counts[tokens[i]] += SEEN_GENERATED;
  device->upload(device, self->loaded.program.shared.slots.token_counts + slot * vocabulary, counts,
                 vocabulary * sizeof *counts);
  free(counts);
}

static void upload_biases(runner *self, int slot, const token_bias *biases, int count) {
  backend *device = self->loaded.device;
  size_t vocabulary = self->loaded.capacity.vocabulary;
  float *table = NEW_ARRAY(float, vocabulary);
  for (int i = 0; i < count; i++) table[biases[i].token] = biases[i].bias;
  device->upload(device, self->loaded.program.shared.slots.biases + slot * vocabulary, table,
                 vocabulary * sizeof *table);
  free(table);
}

static void upload_masks(runner *self, int slot, const uint32_t *masks, size_t size_bytes) {
  const runner_capacity *capacity = &self->loaded.capacity;
  backend *device = self->loaded.device;
  const slot_tables *slots = &self->loaded.program.shared.slots;
  size_t words = MASK_WORDS(capacity->vocabulary);
  int32_t count = (int32_t)(size_bytes / sizeof *masks / words);
  if (count) {
    device->upload(device, slots->masks + mask_row_of(capacity, slot, 0) * words, masks,
                   size_bytes);
  }
  if (count == self->mask_counts[slot]) return;
  self->mask_counts[slot] = count;
  device->upload(device, &slots->cursors[slot].mask_count, &count, sizeof count);
}

static int state_count(const runner *self) {
  const program *all = &self->loaded.program;
  return (all->drafter && all->drafter->model ? all->drafter->model : all->target)->state_count;
}

static void copy_pages(runner *self, const runner_command *command, const int32_t *words) {
  assert(self->collected >= command->collected);
  copy_batch copies = {command->direction, command->awaits,
                       (int)(command->data_bytes / sizeof *words), words};
  host_copier_queue(self->copier, &copies, &command->host,
                    host_block_bytes(&self->loaded.capacity, &command->host));
}

static queue_entry *entry_of(runner *self, uint64_t step_number) {
  return &self->loaded.queue[step_number % self->loaded.capacity.queue_depth];
}

static uint8_t *next_arrays(runner *self) {
  assert(self->submitted - self->collected < (uint64_t)self->loaded.capacity.queue_depth);
  return entry_of(self, self->submitted)->arrays;
}

// Queues some or all of the newest step's operations, and after the last its results.
static void run_part(runner *self, program_part part) {
  backend *device = self->loaded.device;
  const program *all = &self->loaded.program;
  const step_shape *shape = &self->shape;
  size_t first = part == PART_OUTPUTS ? all->outputs_at : 0;
  size_t end = part == PART_LAYERS ? all->outputs_at : all->shared.ops.count;
  device->run(device, all->shared.ops.items + first, (int)(end - first),
              program_graph_key(all, shape, part));
  self->holds_outputs = part == PART_LAYERS;
  if (self->holds_outputs) return;
  queue_entry *entry = entry_of(self, self->submitted - 1);
  entry->refined = shape->refines ? &entry->outputs[shape->work.result_count] : NULL;
  device->download(device, entry->outputs, all->shared.results,
                   (shape->work.result_count + shape->refines) * sizeof(step_output));
  device->record_event(device, (int)(entry - self->loaded.queue));
}

static void queue_step(runner *self, const runner_command *command, const uint8_t *arrays) {
  loaded_model *loaded = &self->loaded;
  backend *device = loaded->device;
  uint8_t *pinned = next_arrays(self);
  if (arrays != pinned) memcpy(pinned, arrays, command->data_bytes);
  if (self->copier) host_copier_await(self->copier, command->awaits);
  device->upload(device, loaded->batch_arrays, pinned, command->data_bytes);
  self->submitted++;
  self->shape =
      (step_shape){command->work, head_choose(loaded->head, &command->work), command->draft_count};
  batch_locate(&self->shape.work, loaded->batch_arrays);
  program_record(&loaded->program, &self->shape);
  run_part(self, command->work.masked ? PART_LAYERS : PART_WHOLE);
}

// A step without rows only marks the end of its image encodings.
static void queue_empty_step(runner *self) {
  queue_entry *entry = entry_of(self, self->submitted++);
  entry->refined = NULL;
  self->loaded.device->record_event(self->loaded.device, (int)(entry - self->loaded.queue));
}

static void encode_image(runner *self, const runner_command *command, const uint8_t *pixels) {
  step_encoding pieces = command->pieces;
  pieces.pixels = pixels;
  image_encoder_run(self->loaded.encoder, &self->loaded.program.shared, &pieces,
                    command->chunk_patches);
}

// A relayed command comes from rank 0 of the same build, so one that does not fit is a bug.
static bool fits(const runner *self, const runner_command *command) {
  const runner_capacity *capacity = &self->loaded.capacity;
  size_t mask_bytes = sizeof(uint32_t) * MASK_WORDS(capacity->vocabulary);
  if (command->slot < 0 || command->slot >= capacity->slots) return false;
  if (command->kind == COMMAND_MASKS) {
    return command->data_bytes <= (1 + capacity->draft_limit) * mask_bytes;
  }
  return command->kind != COMMAND_STEP || (command->data_bytes <= batch_bytes_limit(capacity) &&
                                           command->work.token_count <= capacity->step_tokens);
}

void runner_execute(runner *self, const runner_command *command, const void *data) {
  enum command_kind kind = command->kind;  // read first, or clang-tidy assumes the relay changes it
  assert(fits(self, command));
  if (self->relay) self->relay(self->relay_context, command, data);
  size_t size_bytes = command->data_bytes;
  switch (kind) {
    case COMMAND_HISTORY:
      upload_history(self, command->slot, data, size_bytes / sizeof(int32_t),
                     command->generated_from);
      break;
    case COMMAND_BIASES:
      upload_biases(self, command->slot, data, size_bytes / sizeof(token_bias));
      break;
    case COMMAND_MASKS:
      upload_masks(self, command->slot, data, size_bytes);
      break;
    case COMMAND_COPY:
      copy_pages(self, command, data);
      break;
    case COMMAND_ENCODE:
      encode_image(self, command, data);
      break;
    case COMMAND_STEP:
      command->work.token_count ? queue_step(self, command, data) : queue_empty_step(self);
      break;
    case COMMAND_OUTPUTS:
      run_part(self, PART_OUTPUTS);
  }
}

// ---- Rank 0's calls, each of which becomes a command

void runner_set_history(runner *self, int slot, const int32_t *tokens, int count,
                        int generated_from) {
  runner_command command = {COMMAND_HISTORY, slot, generated_from,
                            .data_bytes = count * sizeof *tokens};
  runner_execute(self, &command, tokens);
}

void runner_set_biases(runner *self, int slot, const token_bias *biases, int count) {
  runner_execute(
      self, &(runner_command){COMMAND_BIASES, slot, .data_bytes = count * sizeof *biases}, biases);
}

void runner_set_masks(runner *self, int slot, const uint32_t *masks, int count) {
  size_t size_bytes = sizeof *masks * count * MASK_WORDS(self->loaded.capacity.vocabulary);
  runner_execute(self, &(runner_command){COMMAND_MASKS, slot, .data_bytes = size_bytes}, masks);
}

void runner_set_mask(runner *self, int slot, const uint32_t *mask) {
  runner_set_masks(self, slot, mask, 1);
}

void runner_copy_pages(runner *self, const copy_batch *copies) {
  runner_command command = {COMMAND_COPY,
                            .awaits = copies->after,
                            .direction = copies->direction,
                            .host = self->loaded.capacity.host,
                            .collected = self->collected,
                            .data_bytes = copies->word_count * sizeof *copies->words};
  runner_execute(self, &command, copies->words);
}

static void release_outputs(runner *self) {
  if (self->holds_outputs) runner_execute(self, &(runner_command){.kind = COMMAND_OUTPUTS}, NULL);
}

static void submit_encoding(runner *self, const step_encoding *pieces) {
  runner_command command = {COMMAND_ENCODE, .pieces = *pieces,
                            .chunk_patches = self->loaded.capacity.images.chunk_patches,
                            .data_bytes = image_encoder_pixel_bytes(self->loaded.encoder, pieces)};
  command.pieces.pixels = NULL;
  runner_execute(self, &command, pieces->pixels);
}

void runner_submit(runner *self, const step *plan) {
  release_outputs(self);
  for (int i = 0; i < plan->encoding_count; i++) submit_encoding(self, &plan->encodings[i]);
  uint8_t *arrays = next_arrays(self);
  runner_command command = {COMMAND_STEP, .draft_count = plan->draft_count, .awaits = plan->awaits};
  if (plan->sequence_count) {
    command.data_bytes =
        batch_pack(plan, &self->loaded.capacity, arrays, self->loaded.batch_arrays, &command.work);
  }
  runner_execute(self, &command, arrays);
}

status runner_collect(runner *self, const step_output **outputs) {
  assert(self->collected < self->submitted);
  if (self->collected + 1 == self->submitted) release_outputs(self);
  const queue_entry *entry = entry_of(self, self->collected);
  *outputs = entry->outputs;
  status result = self->loaded.device->wait(self->loaded.device, (int)(entry - self->loaded.queue));
  self->collected++;
  if (self->copier && result.code == STATUS_OK) result = host_copier_health(self->copier);
  if (entry->refined && result.code == STATUS_OK)
    head_report(self->loaded.head, entry->refined->token);
  collectives *peers = self->loaded.others.peers;
  if (!peers) return result;
  if (result.code != STATUS_OK)
    collectives_abort(peers, with_context(result, "rank %d", peers->rank));
  return collectives_health(peers);
}

void runner_spoil_page(runner *self, int pool, int page) {
  const placed_state *states = self->loaded.program.shared.states;
  backend *device = self->loaded.device;
  for (const placed_state *state = states; state < states + state_count(self); state++) {
    if (state->pool == pool) device->fill(device, unit_of(state, page), 0xff, state->unit_bytes);
  }
}

status runner_open_host_tier(runner *self, size_t size_bytes) {
  loaded_model *loaded = &self->loaded;
  host_layout layout = host_plan(&loaded->capacity, size_bytes);
  if (!layout.block_count) return ok();
  TRY(host_copier_create(loaded->device, loaded->program.shared.states, state_count(self),
                         size_bytes, &self->copier));
  loaded->capacity.host = layout;
  return ok();
}

copy_progress runner_get_copy_progress(const runner *self) {
  return self->copier ? host_copier_progress(self->copier) : (copy_progress){0};
}

void runner_set_copy_listener(runner *self, copy_listener *listener, void *context) {
  if (self->copier) host_copier_set_listener(self->copier, listener, context);
}

collective_time runner_get_collective_time(const runner *self) {
  return self->loaded.collective_time;
}

void runner_narrow(runner *self, const runner_capacity *other) {
  runner_capacity *own = &self->loaded.capacity;
  own->slots = MIN(own->slots, other->slots);
  own->context = MIN(own->context, other->context);
  own->step_tokens = MIN(own->step_tokens, other->step_tokens);
  for (int i = 0; i < own->pool_count; i++) {
    own->pools[i].page_count = MIN(own->pools[i].page_count, other->pools[i].page_count);
  }
  host_layout_narrow(&own->host, other);
  own->images.chunk_patches = MIN(own->images.chunk_patches, other->images.chunk_patches);
  if (!other->images.token_limit) own->images = (image_capacity){0};
  own->state_pages = MAX(own->state_pages, other->state_pages);
  if (!own->state_pages) return;
  int kv_pages = own->pools[own->state_pool].page_count - LEAST_STATES * own->state_pages;
  own->context = (int)MIN(own->context, (int64_t)MAX(kv_pages, 0) * PAGE_TOKENS);
}

void runner_set_relay(runner *self, runner_relay *relay, void *context) {
  self->relay = relay;
  self->relay_context = context;
}

bool runner_awaits_command(const runner *self) {
  return self->holds_outputs;
}

runner_progress runner_get_progress(const runner *self) {
  const rank_comm *others = &self->loaded.others;
  uint8_t pulse = *others->pulse + others->peers->meetings;
  return (runner_progress){self->submitted, self->collected, pulse};
}
