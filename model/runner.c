#include "model/runner.h"

#include <assert.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "model/formulas.h"
#include "model/forward.h"

// The host's side of one step under way.
typedef struct {
  uint8_t *arrays;
  step_output *outputs;
} queue_entry;

struct runner {
  backend *device;
  runner_capacity capacity;
  forward_pass pass;
  uint8_t *device_arrays;
  batch work;
  queue_entry queue[MARK_LIMIT];
  uint64_t submitted;
  uint64_t collected;
};

static status place_weights(backend *device, model_description *model) {
  for (int i = 0; i < model->vector_count; i++) {
    vector *weights = model->vectors[i];
    void *placed;
    TRY(device->allocate(device, weights->length * sizeof(float), &placed));
    device->upload(device, placed, weights->values, weights->length * sizeof(float));
    weights->placed = placed;
  }
  return device->place(device, model->matrices, model->matrix_count);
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
    TRY(device->allocate(device, pages * kv_layer_page_bytes(block, device->operand_bytes),
                         (void **)&self->pass.caches[i]));
  }
  return ok();
}

static status load(runner *self, model_description *model, const runner_options *options) {
  backend *device = self->device;
  TRY(place_weights(device, model));
  TRY(forward_allocate(&self->pass));
  TRY(device->reserve(
      device, &(backend_limits){self->capacity.step_tokens, self->pass.sample_rows, model}));
  TRY(allocate_pools(self, options));
  TRY(allocate_queue(self));
  device->mark(device, 0);
  return device->wait(device, 0);
}

status runner_create(backend *device, model_description *model, const runner_options *options,
                     runner **out) {
  runner *self = NEW(runner);
  self->device = device;
  self->capacity = (runner_capacity){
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
  free(self->pass.caches);
  free(self);
}

const runner_capacity *runner_get_capacity(const runner *self) {
  return &self->capacity;
}

void runner_set_history(runner *self, int slot, const int32_t *tokens, int count,
                        int generated_from) {
  size_t vocabulary = self->pass.model->vocabulary;
  uint32_t *tallies = NEW_ARRAY(uint32_t, vocabulary);
  for (int i = 0; i < generated_from; i++) tallies[tokens[i]] = TALLY_PROMPT;
  for (int i = generated_from; i < count; i++) tallies[tokens[i]] += TALLY_GENERATED;
  self->device->upload(self->device, self->pass.slots.tallies + slot * vocabulary, tallies,
                       vocabulary * sizeof *tallies);
  free(tallies);
}

void runner_set_biases(runner *self, int slot, const token_bias *biases, int count) {
  size_t vocabulary = self->pass.model->vocabulary;
  float *table = NEW_ARRAY(float, vocabulary);
  for (int i = 0; i < count; i++) table[biases[i].token] = biases[i].bias;
  self->device->upload(self->device, self->pass.slots.biases + slot * vocabulary, table,
                       vocabulary * sizeof *table);
  free(table);
}

void runner_set_mask(runner *self, int slot, const uint32_t *mask) {
  size_t words = MASK_WORDS(self->pass.model->vocabulary);
  self->device->upload(self->device, self->pass.slots.masks + slot * words, mask,
                       words * sizeof *mask);
}

static void run_pass(void *context) {
  runner *self = context;
  forward_run(&self->pass, &self->work);
}

void runner_submit(runner *self, const step *plan) {
  assert(self->submitted - self->collected < (uint64_t)self->capacity.queue_depth);
  backend *device = self->device;
  int turn = (int)(self->submitted++ % self->capacity.queue_depth);
  queue_entry *entry = &self->queue[turn];
  batch *work = &self->work;
  size_t array_bytes = batch_pack(plan, &self->capacity, entry->arrays, self->device_arrays, work);
  device->upload(device, self->device_arrays, entry->arrays, array_bytes);

  // Decode steps of one size differ only in what the arrays hold.
  if (work->single_count == work->token_count && work->output_count == work->token_count) {
    device->replay(device, work->token_count, run_pass, self);
  } else {
    run_pass(self);
  }
  device->download(device, entry->outputs, self->pass.results,
                   work->result_count * sizeof(step_output));
  device->mark(device, turn);
}

status runner_collect(runner *self, const step_output **outputs) {
  assert(self->collected < self->submitted);
  int turn = (int)(self->collected++ % self->capacity.queue_depth);
  *outputs = self->queue[turn].outputs;
  return self->device->wait(self->device, turn);
}

void runner_spoil_page(runner *self, int pool, int page) {
  const model_description *model = self->pass.model;
  for (int i = 0; i < model->layer_count; i++) {
    const attention_block *block = &model->layers[i].attention;
    if (kv_pool_of(&self->capacity, block) != pool) continue;
    size_t page_bytes = kv_layer_page_bytes(block, self->device->operand_bytes);
    uint8_t *cache = (uint8_t *)self->pass.caches[i];
    self->device->fill(self->device, cache + page * page_bytes, 0xff, page_bytes);
  }
}
