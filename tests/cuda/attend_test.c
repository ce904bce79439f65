// Attention, over pages that start as NaN and lie in no order.
#include <math.h>

#include "base/numbers.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

// Queries, keys, weights, values and the output are each rounded to BF16. Values are within 2.
static const tolerance ATTENDED = {0.02F, BF16_ROUNDING};

enum { KINDS = 5, SEQUENCES = 44, SEQUENCE_PAGES = 80, PAGES = 151, STEP_TOKENS = 2400 };

// The tokens that each sequence brings to each step: prefill, mixed steps, and decode. The last
// number stands for all further sequences.
static const int STEPS[][KINDS] = {
    {1, 31, 64, 1700, 0}, {1, 1, 65, 350, 0}, {2, 1, 0, 0, 3}, {0, 0, 0, 17, 0}, {1, 1, 1, 1, 0},
    {0, 0, 0, 1, 0},      {1, 1, 2, 1, 1},    {0, 0, 1, 0, 0}, {0, 0, 0, 1, 0},
};

typedef struct {
  const char *name;
  attention_block shape;
  bool fp8_cache;
} scene;

typedef struct {
  int positions[SEQUENCES];
  int32_t tables[SEQUENCES][SEQUENCE_PAGES];
  int pages_taken;
} history;

static batch pack(rig *self, const int counts[KINDS], history *past) {
  step_sequence sequences[SEQUENCES];
  step plan = {0, sequences};
  for (int s = 0; s < SEQUENCES; s++) {
    int count = counts[MIN(s, KINDS - 1)], position = past->positions[s];
    if (!count) continue;
    past->positions[s] += count;
    for (int i = DIVIDE_UP(position, PAGE_TOKENS); i * PAGE_TOKENS < position + count; i++) {
      past->tables[s][i] = past->pages_taken++ * 47 % PAGES;
    }
    sequences[plan.sequence_count++] = (step_sequence){
        .slot = s, .position = position, .token_count = count, .pages = {past->tables[s]}};
  }
  assert_true(past->pages_taken <= PAGES);
  runner_capacity capacity = {.slots = SEQUENCES,
                              .context = SEQUENCE_PAGES * PAGE_TOKENS,
                              .step_tokens = STEP_TOKENS,
                              .pool_count = 1,
                              .pools = {{.window = self->layer.attention.window}}};
  size_t size_bytes = batch_bytes_limit(&capacity);
  uint8_t *host = random_weights_hold(self->made, size_bytes, 1);
  uint8_t *placed = rig_bytes(self, host, size_bytes);
  batch work;
  self->device->upload(self->device, placed, host,
                       batch_pack(&plan, &capacity, host, placed, &work));
  return work;
}

// Gemma's kind has norms and a scale of 1; the others have sinks and a scale on the rotation.
static void describe(rig *self, const attention_block *shape) {
  attention_block *block = &self->layer.attention;
  *block = *shape;
  int size = block->head_size;
  int qkv_heads = block->heads + block->kv_heads * (block->value_from_key ? 1 : 2);
  block->qkv = random_weights_hold(self->made, 1, sizeof(matrix));
  block->qkv->rows = qkv_heads * size;
  block->frequencies = random_vector(self->made, size / 2, 0.5F, 0.5F);
  if (block->value_norm) {
    block->query_norm = random_vector(self->made, size, 1.5F / sqrtf(size), 0.02F);
    block->key_norm = random_vector(self->made, size, 1, 0.3F);
    block->scale = block->rope_scale = 1;
  } else {
    block->sinks = random_vector(self->made, block->heads, 2, 3);
    block->scale = 1 / sqrtf(size);
    block->rope_scale = 1.1F;
  }
}

static void attend(rig *self, const void *details) {
  const scene *asked = details;
  const attention_block *block = &self->layer.attention;
  describe(self, &asked->shape);
  rig_start(self, STEP_TOKENS);
  operand *cache = rig_output(self, PAGES * kv_layer_page_bytes(block, 1));
  history past = {0};
  for (size_t i = 0; i < COUNT_OF(STEPS); i++) {
    batch work = pack(self, STEPS[i], &past);
    size_t count = (size_t)work.token_count * block->heads * block->head_size;
    attend_op op = {&work,
                    block,
                    1e-3F,
                    0,
                    rig_random_sums(self, work.token_count * block->qkv->rows, 2),
                    cache,
                    rig_output(self, count),
                    asked->fp8_cache};
    self->device->attend(self->device, &op);
    rig_show(self, op.output, OPERANDS, count, ATTENDED);
  }
}

static void twins_agree(void **state) {
  const scene *asked = *state;
  assert_twins_agree(attend, asked, asked->name);
}

#define SCENE(fp8, ...) {#__VA_ARGS__ ", FP8: " #fp8, {__VA_ARGS__}, fp8}

// Many KV heads leave a context few splits, each of which goes round its ring several times. With
// the most, one block takes more stages than a warp looks up pages for at once.
static const scene SCENES[] = {
    SCENE(false, .heads = 16, .kv_heads = 8, .head_size = 256, .window = 1024, .value_norm = true),
    SCENE(false, .heads = 16, .kv_heads = 2, .head_size = 512, .value_norm = true,
          .value_from_key = true),
    SCENE(false, .heads = 8, .kv_heads = 2, .head_size = 128),
    SCENE(false, .heads = 16, .kv_heads = 16, .head_size = 128),
    SCENE(false, .heads = 16, .kv_heads = 2, .head_size = 64, .window = 128),
    SCENE(false, .heads = 9, .kv_heads = 3, .head_size = 64),
    SCENE(false, .heads = 34, .kv_heads = 34, .head_size = 40),
    SCENE(false, .heads = 67, .kv_heads = 67, .head_size = 72),
    SCENE(false, .heads = 20, .kv_heads = 1, .head_size = 24, .window = 5),
    SCENE(false, .heads = 2, .kv_heads = 2, .head_size = 80, .window = 33, .value_norm = true),
    SCENE(false, .heads = 11, .kv_heads = 1, .head_size = 136, .window = 300),
    SCENE(true, .heads = 34, .kv_heads = 34, .head_size = 48),
    SCENE(true, .heads = 16, .kv_heads = 16, .head_size = 128),
    SCENE(true, .heads = 4, .kv_heads = 2, .head_size = 256, .window = 1024),
    SCENE(true, .heads = 8, .kv_heads = 1, .head_size = 512, .value_from_key = true),
};

int main(void) {
  struct CMUnitTest tests[COUNT_OF(SCENES)];
  for (size_t i = 0; i < COUNT_OF(SCENES); i++) {
    tests[i] =
        (struct CMUnitTest){SCENES[i].name, twins_agree, .initial_state = (void *)&SCENES[i]};
  }
  return cmocka_run_group_tests(tests, NULL, NULL);
}
