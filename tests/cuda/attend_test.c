// Attention, over pages that start as NaN and lie in no order.
#include <math.h>

#include "base/numbers.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

// Queries, keys, weights, values and the output are each rounded to BF16. Values are within 2.
static const tolerance ATTENDED = {0.02F, BF16_ROUNDING};

enum { SEQUENCES = 4, SEQUENCE_PAGES = 80, STEP_TOKENS = 2400 };

// The tokens that each sequence brings to each step: prefill, mixed steps, and decode.
static const int STEPS[][SEQUENCES] = {
    {1, 31, 64, 2200}, {1, 1, 65, 1}, {2, 1, 0, 0}, {0, 0, 0, 17}, {1, 1, 1, 1}, {0, 0, 0, 1},
};

static batch pack(rig *self, const int counts[SEQUENCES], int positions[SEQUENCES]) {
  int32_t pages[SEQUENCES][SEQUENCE_PAGES];
  step_sequence sequences[SEQUENCES];
  step plan = {0, sequences};
  for (int s = 0; s < SEQUENCES; s++) {
    for (int i = 0; i < SEQUENCE_PAGES; i++) pages[s][i] = i * 7 % SEQUENCE_PAGES * SEQUENCES + s;
    if (!counts[s]) continue;
    sequences[plan.sequence_count++] = (step_sequence){
        .slot = s, .position = positions[s], .token_count = counts[s], .pages = {pages[s]}};
    positions[s] += counts[s];
  }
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
  const attention_block *block = &self->layer.attention;
  describe(self, details);
  rig_start(self, STEP_TOKENS);
  operand *cache = rig_output(self, SEQUENCES * SEQUENCE_PAGES * kv_layer_page_bytes(block, 1));
  int positions[SEQUENCES] = {0};
  for (size_t i = 0; i < COUNT_OF(STEPS); i++) {
    batch work = pack(self, STEPS[i], positions);
    size_t count = (size_t)work.token_count * block->heads * block->head_size;
    attend_op op = {&work,
                    block,
                    1e-3F,
                    0,
                    rig_random_sums(self, work.token_count * block->qkv->rows, 2),
                    cache,
                    rig_output(self, count)};
    self->device->attend(self->device, &op);
    rig_show(self, op.output, OPERANDS, count, ATTENDED);
  }
}

TEST(each_head_size_group_and_window) {
  const attention_block shapes[] = {
      {.heads = 4, .kv_heads = 2, .head_size = 256, .window = 1024, .value_norm = true},
      {.heads = 8, .kv_heads = 1, .head_size = 512, .value_norm = true, .value_from_key = true},
      {.heads = 8, .kv_heads = 2, .head_size = 128},
      {.heads = 16, .kv_heads = 2, .head_size = 64, .window = 128},
      {.heads = 9, .kv_heads = 3, .head_size = 64},
      {.heads = 20, .kv_heads = 1, .head_size = 24, .window = 5},
      {.heads = 2, .kv_heads = 2, .head_size = 80, .window = 33, .value_norm = true},
  };
  for (size_t i = 0; i < COUNT_OF(shapes); i++) {
    char *name = format_string("head size %d, window %d", shapes[i].head_size, shapes[i].window);
    assert_twins_agree(attend, &shapes[i], name);
    free(name);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(each_head_size_group_and_window)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
