#include "model/run/runner.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "model/formulas.h"
#include "model/head/head.h"
#include "model/parallel/shard.h"
#include "model/run/forward.h"

// The host's side of one step under way.
typedef struct {
  uint8_t *arrays;
  step_output *outputs;
  const step_output *refined;  // NULL, or the extra output of a step that refines
} queue_entry;

struct runner {
  backend *device;
  runner_capacity capacity;
  forward_pass pass;
  uint8_t *device_arrays;
  batch work;
  head *head;
  bool refines;
  bool holds_outputs;  // of the newest step, for its masks
  queue_entry queue[EVENT_LIMIT];
  _Atomic uint64_t submitted;
  _Atomic uint64_t collected;

  // Among several ranks.
  model_description *share;
  rank_comm others;
  runner_relay *relay;
  void *relay_context;
};

static status place_vectors(backend *device, model_description *model) {
  for (int i = 0; i < model->vector_count; i++) {
    vector *weights = model->vectors[i];
    void *placed;
    TRY(device->allocate(device, weights->length * sizeof(float), &placed));
    device->upload(device, placed, weights->values, weights->length * sizeof(float));
    weights->placed = placed;
  }
  return ok();
}

static status place_matrices(backend *device, model_description *model, size_t expert_bytes) {
  if (!expert_bytes) return device->place(device, model->matrices, model->matrix_count);
  if (device->place_offloaded) return device->place_offloaded(device, model, expert_bytes);
  return failure(STATUS_INVALID_ARGUMENT, "only a GPU can leave experts in host memory, not %s",
                 device->name);
}

static status allocate_queue(runner *self) {
  backend *device = self->device;
  size_t array_bytes = batch_bytes_limit(&self->capacity);
  size_t output_bytes = self->capacity.step_tokens * (1 + TOP_LIMIT) * sizeof(step_output);
  for (int i = 0; i < self->capacity.queue_depth; i++) {
    TRY(device->allocate_host(device, array_bytes, (void **)&self->queue[i].arrays));
    TRY(device->allocate_host(device, output_bytes, (void **)&self->queue[i].outputs));
  }
  return device->allocate(device, array_bytes, (void **)&self->device_arrays);
}

// The pools take what the weights and the working memory have left.
static status allocate_pools(runner *self, const runner_options *options) {
  backend *device = self->device;
  const model_description *model = self->pass.model;
  size_t budget_bytes = device->free_bytes(device);
  if (options->memory_bytes) {
    size_t used_bytes = device->used_bytes(device);
    if (used_bytes >= options->memory_bytes) {
      return failure(STATUS_RESOURCE_EXHAUSTED,
                     "the weights and working memory take %.3g GB, more than the %.3g GB allowed",
                     1e-9 * used_bytes, 1e-9 * options->memory_bytes);
    }
    budget_bytes = MIN(budget_bytes, options->memory_bytes - used_bytes);
  }
  TRY(kv_plan(model, options, device->operand_bytes, budget_bytes, &self->capacity));
  for (int i = 0; i < model->layer_count; i++) {
    const attention_block *block = &model->layers[i].attention;
    int pages = self->capacity.pools[kv_pool_of(&self->capacity, block)].page_count;
    TRY(device->allocate(device, pages * kv_layer_page_bytes(block, self->capacity.kv_item_bytes),
                         (void **)&self->pass.caches[i]));
  }
  return ok();
}

static status load(runner *self, model_description *model, const runner_options *options) {
  backend *device = self->device;
  collectives *peers = self->others.peers;
  if (peers) {
    TRY(shard_create(model, peers->rank, peers->ranks, &self->share));
    model = self->share;
    self->pass.others = &self->others;
  }
  TRY(head_create(model, options->head, device, &self->head));
  self->pass.model = model = head_model(self->head);
  TRY(place_matrices(device, model, options->expert_bytes));
  TRY(place_vectors(device, model));  // Some are made as matrices are read.
  TRY(forward_allocate(&self->pass));
  TRY(device->reserve(
      device, &(backend_limits){self->capacity.step_tokens, self->pass.sample_rows, model}));
  TRY(allocate_pools(self, options));
  TRY(allocate_queue(self));
  device->record_event(device, 0);
  return device->wait(device, 0);
}

status runner_create(backend *device, model_description *model, const runner_options *options,
                     runner **out) {
  return runner_create_rank(device, model, options, NULL, out);
}

status runner_create_rank(backend *device, model_description *model, const runner_options *options,
                          collectives *peers, runner **out) {
  runner *self = NEW(runner);
  self->device = device;
  self->others = (rank_comm){.device = device, .peers = peers};
  self->capacity = (runner_capacity){
      .vocabulary = model->vocabulary,
      .slots = options->slots,
      .step_tokens =
          MAX(options->step_tokens ? options->step_tokens : device->step_tokens, options->slots),
      .queue_depth = device->queue_depth,
  };
  self->pass = (forward_pass){.device = device, .model = model, .capacity = &self->capacity};
  self->pass.caches = NEW_ARRAY(operand *, model->layer_count);
  status result = load(self, model, options);
  if (result.code != STATUS_OK) {
    runner_destroy(self);
    self = NULL;
  }
  *out = self;
  return result;
}

void runner_destroy(runner *self) {
  if (!self) return;
  head_destroy(self->head);
  shard_destroy(self->share);
  free(self->pass.caches);
  free(self);
}

const runner_capacity *runner_get_capacity(const runner *self) {
  return &self->capacity;
}

static void pass_on(const runner *self, runner_command command, const void *data) {
  if (self->relay) self->relay(self->relay_context, &command, data);
}

void runner_set_history(runner *self, int slot, const int32_t *tokens, int count,
                        int generated_from) {
  pass_on(
      self,
      (runner_command){COMMAND_HISTORY, slot, generated_from, .data_bytes = count * sizeof *tokens},
      tokens);
  size_t vocabulary = self->pass.model->vocabulary;
  uint32_t *token_counts = NEW_ARRAY(uint32_t, vocabulary);
  for (int i = 0; i < generated_from; i++) token_counts[tokens[i]] = SEEN_PROMPT;
  for (int i = generated_from; i < count; i++) token_counts[tokens[i]] += SEEN_GENERATED;
  self->device->upload(self->device, self->pass.slots.token_counts + slot * vocabulary,
                       token_counts, vocabulary * sizeof *token_counts);
  free(token_counts);
}

void runner_set_biases(runner *self, int slot, const token_bias *biases, int count) {
  pass_on(self, (runner_command){COMMAND_BIASES, slot, .data_bytes = count * sizeof *biases},
          biases);
  size_t vocabulary = self->pass.model->vocabulary;
  float *table = NEW_ARRAY(float, vocabulary);
  for (int i = 0; i < count; i++) table[biases[i].token] = biases[i].bias;
  self->device->upload(self->device, self->pass.slots.biases + slot * vocabulary, table,
                       vocabulary * sizeof *table);
  free(table);
}

void runner_set_mask(runner *self, int slot, const uint32_t *mask) {
  size_t words = MASK_WORDS(self->pass.model->vocabulary);
  pass_on(self, (runner_command){COMMAND_MASK, slot, .data_bytes = words * sizeof *mask}, mask);
  self->device->upload(self->device, self->pass.slots.masks + slot * words, mask,
                       words * sizeof *mask);
}

static void run_layers(void *context) {
  runner *self = context;
  forward_layers(&self->pass, &self->work);
}

static void run_whole_pass(void *context) {
  runner *self = context;
  run_layers(self);
  forward_outputs(&self->pass, &self->work, self->refines);
}

static uint8_t *next_arrays(const runner *self) {
  assert(self->submitted - self->collected < (uint64_t)self->capacity.queue_depth);
  return self->queue[self->submitted % self->capacity.queue_depth].arrays;
}

// Ends the newest step.
static void queue_results(runner *self) {
  backend *device = self->device;
  int turn = (int)((self->submitted - 1) % self->capacity.queue_depth);
  queue_entry *entry = &self->queue[turn];
  entry->refined = self->refines ? &entry->outputs[self->work.result_count] : NULL;
  device->download(device, entry->outputs, self->pass.results,
                   (self->work.result_count + self->refines) * sizeof(step_output));
  device->record_event(device, turn);
}

// Queues `work`, whose arrays are in `next_arrays`.
static void queue_step(runner *self, size_t array_bytes) {
  backend *device = self->device;
  batch *work = &self->work;
  device->upload(device, self->device_arrays, next_arrays(self), array_bytes);
  self->submitted++;
  self->refines = head_choose(self->head, work);
  self->holds_outputs = work->masked;
  void (*record)(void *) = work->masked ? run_layers : run_whole_pass;

  // Decode steps of one size differ only in what the arrays hold.
  if (work->decode_count == work->token_count && work->output_count == work->token_count) {
    int variant = work->masked ? 0 : 1 + 2 * (self->share ? work->filters : 0) + self->refines;
    device->replay(device, work->token_count, variant, record, self);
  } else {
    record(self);
  }
  if (!work->masked) queue_results(self);
}

static void release_outputs(runner *self) {
  if (!self->holds_outputs) return;
  self->holds_outputs = false;
  pass_on(self, (runner_command){.kind = COMMAND_OUTPUTS}, NULL);
  forward_outputs(&self->pass, &self->work, self->refines);
  queue_results(self);
}

void runner_submit(runner *self, const step *plan) {
  release_outputs(self);
  uint8_t *arrays = next_arrays(self);
  size_t array_bytes = batch_pack(plan, &self->capacity, arrays, self->device_arrays, &self->work);
  pass_on(self, (runner_command){COMMAND_STEP, .work = self->work, .data_bytes = array_bytes},
          arrays);
  queue_step(self, array_bytes);
}

status runner_collect(runner *self, const step_output **outputs) {
  assert(self->collected < self->submitted);
  if (self->collected + 1 == self->submitted) release_outputs(self);
  int turn = (int)(self->collected % self->capacity.queue_depth);
  *outputs = self->queue[turn].outputs;
  status result = self->device->wait(self->device, turn);
  self->collected++;
  const step_output *refined = self->queue[turn].refined;
  if (refined && result.code == STATUS_OK) head_report(self->head, refined->token);
  collectives *peers = self->others.peers;
  if (!peers) return result;
  if (result.code != STATUS_OK)
    collectives_abort(peers, with_context(result, "rank %d", peers->rank));
  return collectives_health(peers);
}

void runner_spoil_page(runner *self, int pool, int page) {
  const model_description *model = self->pass.model;
  for (int i = 0; i < model->layer_count; i++) {
    const attention_block *block = &model->layers[i].attention;
    if (kv_pool_of(&self->capacity, block) != pool) continue;
    size_t page_bytes = kv_layer_page_bytes(block, self->capacity.kv_item_bytes);
    uint8_t *cache = (uint8_t *)self->pass.caches[i];
    self->device->fill(self->device, cache + page * page_bytes, 0xff, page_bytes);
  }
}

void runner_narrow(runner *self, const runner_capacity *other) {
  runner_capacity *own = &self->capacity;
  own->context = MIN(own->context, other->context);
  for (int i = 0; i < own->pool_count; i++) {
    own->pools[i].page_count = MIN(own->pools[i].page_count, other->pools[i].page_count);
  }
}

void runner_set_relay(runner *self, runner_relay *relay, void *context) {
  self->relay = relay;
  self->relay_context = context;
}

void runner_execute(runner *self, const runner_command *command, const void *data) {
  size_t size_bytes = command->data_bytes;
  switch (command->kind) {
    case COMMAND_HISTORY:
      runner_set_history(self, command->slot, data, size_bytes / sizeof(int32_t),
                         command->generated_from);
      break;
    case COMMAND_BIASES:
      runner_set_biases(self, command->slot, data, size_bytes / sizeof(token_bias));
      break;
    case COMMAND_MASK:
      runner_set_mask(self, command->slot, data);
      break;
    case COMMAND_OUTPUTS:
      release_outputs(self);
      break;
    case COMMAND_STEP:
      memcpy(next_arrays(self), data, size_bytes);
      self->work = command->work;
      batch_locate(&self->work, self->device_arrays);
      queue_step(self, size_bytes);
  }
}

bool runner_awaits_command(const runner *self) {
  return self->holds_outputs;
}

runner_progress runner_get_progress(const runner *self) {
  uint8_t pulse = *self->others.pulse + self->others.peers->meetings;
  return (runner_progress){self->submitted, self->collected, pulse};
}
