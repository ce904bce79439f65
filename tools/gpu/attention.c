// Times one layer's attention, from its projections to its output, and prints a Markdown table.
//
//     tools/bazel run //tools/gpu:attention [-- fp8]
//
// Layers follow each other as in a step, and their keys and values never stay in the L2 cache.
// With the argument `fp8` they are held in FP8.
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "cuda/cuda.h"
#include "model/blocks/attention.h"
#include "tests/backend/random_weights.h"

enum { STREAM_LIMIT = 512, TOKEN_LIMIT = 8192, CONTEXT_LIMIT = 16384, LAYERS = 96 };
enum { QKV_WIDTH_LIMIT = 9216, HEAD_SIZE_LIMIT = 512 };
static const size_t CACHE_BYTES = (size_t)5 << 30;

static const struct {
  const char *name;
  attention_spec shape;
  bool normalized;  // it has query and key norms; otherwise it has sinks
} KINDS[] = {
    {"Qwen3-30B-A3B", {.heads = 32, .kv_heads = 4, .head_size = 128}, true},
    {"gpt-oss-20b, full", {.heads = 64, .kv_heads = 8, .head_size = 64}, false},
    {"gpt-oss-20b, sliding", {.heads = 64, .kv_heads = 8, .head_size = 64, .window = 128}, false},
    {"Gemma 4, full", {.heads = 16, .kv_heads = 2, .head_size = 512, .value_from_key = true}, true},
    {"Gemma 4, sliding", {.heads = 16, .kv_heads = 8, .head_size = 256, .window = 1024}, true},
};

typedef struct {
  int streams;
  int tokens;   // new tokens for each stream
  int context;  // each stream's length, with the new tokens
} load;

static const load LOADS[] = {
    {1, 1, 1088},
    {1, 1, CONTEXT_LIMIT},
    {8, 1, 1088},
    {64, 1, 1088},
    {STREAM_LIMIT, 1, 1088},
    {1, 1024, 1024},
    {1, TOKEN_LIMIT, TOKEN_LIMIT},
};

typedef struct {
  backend *device;
  random_weights *made;
  attention_spec spec;
  runner_capacity capacity;
  vector numbers;  // serves as norms, frequencies and sinks
  uint8_t *arrays, *caches;
  batch work;
  attend_op op;
  size_t cache_bytes;  // of a layer
  int layers;
  int graphs;
} bench;

static status upload_random(bench *self, size_t count, float middle, float spread, void *out) {
  TRY(self->device->allocate(self->device, count * sizeof(float), out));
  size_t pattern = MIN(count, 1000003);
  float *values = random_floats(self->made, pattern, middle, spread);
  for (size_t at = 0; at < count; at += pattern) {
    self->device->upload(self->device, *(float **)out + at, values,
                         MIN(pattern, count - at) * sizeof(float));
  }
  return ok();
}

static status make_buffers(bench *self) {
  backend *device = self->device;
  size_t numbers = (size_t)TOKEN_LIMIT * QKV_WIDTH_LIMIT;
  TRY(upload_random(self, numbers, 0, 1.7F, &self->op.qkv));
  TRY(upload_random(self, HEAD_SIZE_LIMIT, 0.7F, 0.3F, &self->numbers.placed));
  TRY(device->allocate(device, numbers * device->operand_bytes, (void **)&self->op.output));
  TRY(device->allocate(device, batch_bytes_limit(&self->capacity), (void **)&self->arrays));
  TRY(device->allocate(device, CACHE_BYTES, (void **)&self->caches));
  device->fill(device, self->caches, 0x3c, CACHE_BYTES);
  return ok();
}

static void pack(bench *self, load size) {
  int stream_pages = DIVIDE_UP(size.context, PAGE_TOKENS), count = size.streams * stream_pages;
  int32_t *pages = random_weights_hold(self->made, count, sizeof *pages);
  for (int i = 0; i < count; i++) pages[i] = i * 7919 % count;
  static const int32_t tokens[TOKEN_LIMIT];
  static step_sequence sequences[STREAM_LIMIT];
  for (int s = 0; s < size.streams; s++) {
    sequences[s] = (step_sequence){.slot = s,
                                   .position = size.context - size.tokens,
                                   .token_count = size.tokens,
                                   .tokens = tokens,
                                   .pages = {pages + s * stream_pages}};
  }
  uint8_t *host = random_weights_hold(self->made, batch_bytes_limit(&self->capacity), 1);
  size_t size_bytes = batch_pack(&(step){size.streams, .sequences = sequences}, &self->capacity,
                                 host, self->arrays, &self->work);
  self->device->upload(self->device, self->arrays, host, size_bytes);
  self->cache_bytes = count * attention_page_bytes(self->op.spec, self->capacity.kv_item_bytes);
  self->layers = size.streams * size.tokens > 32 ? LAYERS / 12 : LAYERS;
}

static void list_layers(bench *self, any_op *ops) {
  for (int i = 0; i < self->layers; i++) {
    size_t place = i % (CACHE_BYTES / self->cache_bytes);
    self->op.cache = (operand *)(self->caches + place * self->cache_bytes);
    ops[i] = op_attend(self->op);
  }
}

static status time_layer(bench *self, double *seconds) {
  backend *device = self->device;
  any_op ops[LAYERS];
  list_layers(self, ops);
  TRY(device->reserve(device, ops, self->layers));
  self->graphs++;
  for (int repeats = 1; repeats <= 4; repeats += 3) {  // The first round warms up.
    double start = clock_seconds();
    for (int i = 0; i < repeats; i++) {
      device->run(device, ops, self->layers, self->graphs);
    }
    TRY(backend_finish(device));
    *seconds = (clock_seconds() - start) / (repeats * self->layers);
  }
  return ok();
}

static status print_cell(bench *self, load size) {
  const attention_spec *spec = self->op.spec;
  double seconds, keys = 0;
  pack(self, size);
  TRY(time_layer(self, &seconds));
  for (int seen = size.context - size.tokens + 1; seen <= size.context; seen++) {
    keys += size.streams * (spec->window ? MIN(seen, spec->window) : seen);
  }
  double bytes = keys * attention_page_bytes(spec, self->capacity.kv_item_bytes) / PAGE_TOKENS;
  double operations = 4 * keys * spec->heads * spec->head_size;
  printf(" %.1f µs, %.0f %s |", 1e6 * seconds,
         (size.tokens == 1 ? 1e-9 * bytes : 1e-12 * operations) / seconds,
         size.tokens == 1 ? "GB/s" : "TFLOP/s");
  return ok();
}

static status print_row(bench *self, int kind) {
  attention_spec *spec = &self->spec;
  *spec = KINDS[kind].shape;
  spec->scale = 0.1F;
  spec->rope.size = spec->head_size;
  spec->rope.scale = 1;
  spec->rope.frequencies = &self->numbers;
  spec->query_norm = spec->key_norm = KINDS[kind].normalized ? &self->numbers : NULL;
  spec->sinks = KINDS[kind].normalized ? NULL : &self->numbers;
  self->capacity.pools[0].window = spec->window;
  printf("| %s |", KINDS[kind].name);
  for (size_t i = 0; i < COUNT_OF(LOADS); i++) TRY(print_cell(self, LOADS[i]));
  printf("\n");
  return ok();
}

static status print_table(bench *self) {
  TRY(cuda_backend_create(0, &self->device));
  TRY(make_buffers(self));
  puts("| layer | 1 stream at 1k | at 16k | 8 at 1k | 64 | 512 | a prompt of 1,024 | of 8,192 |");
  puts("|---|---|---|---|---|---|---|---|");
  for (int kind = 0; kind < (int)COUNT_OF(KINDS); kind++) TRY(print_row(self, kind));
  return ok();
}

int main(int count, char **arguments) {
  bool fp8 = count > 1 && !strcmp(arguments[1], "fp8");
  bench self = {.made = random_weights_create(1),
                .capacity = {.slots = STREAM_LIMIT,
                             .context = CONTEXT_LIMIT,
                             .step_tokens = TOKEN_LIMIT,
                             .pool_count = 1,
                             .kv_item_bytes = fp8 ? 1 : 2},
                .op = {&self.work, &self.spec, 1e-6F, .fp8_cache = fp8}};
  status result = print_table(&self);
  if (self.device) self.device->destroy(self.device);
  random_weights_destroy(self.made);
  if (result.code != STATUS_OK) log_error("%s", result.message);
  return result.code != STATUS_OK;
}
