// Attention, over pages that start as NaN and lie in no order.
#include <math.h>

#include "base/numbers.h"
#include "model/blocks/attention.h"
#include "tests/backend/run_op.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

// Queries, keys, weights, values and the output are each rounded to BF16. Values are within 2.
static const tolerance ATTENDED = {0.02F, BF16_ROUNDING};

enum { KINDS = 5, SEQUENCES = 44, SEQUENCE_PAGES = 80, PAGES = 151, STEP_TOKENS = 2400 };

// The tokens that each sequence brings to each step: prefill, mixed steps, decode, and drafts. The
// last number stands for all further sequences.
static const int STEPS[][KINDS] = {
    {1, 31, 64, 1700, 0}, {1, 1, 65, 350, 0}, {2, 1, 0, 0, 3}, {0, 0, 0, 17, 0}, {1, 1, 1, 1, 0},
    {0, 0, 0, 1, 0},      {1, 1, 2, 1, 1},    {0, 0, 1, 0, 0}, {0, 0, 0, 1, 0},  {0, 0, 0, 5, 0},
    {1, 8, 8, 8, 0},      {3, 3, 3, 3, 3},    {0, 2, 0, 2, 0},
};

typedef struct {
  const char *name;
  attention_spec shape;
  bool fp8_cache;
} scene;

typedef struct {
  int positions[SEQUENCES];
  int32_t tables[SEQUENCES][SEQUENCE_PAGES];
  int pages_taken;
} history;

// Each lies within one step, and the longer ones pass a window or a query block.
static const step_image IMAGES[KINDS][3] = {{{0}},
                                            {{1, 2, 3, 0}, {9, 4, 5, 0}},
                                            {{0, 8, 8, 0}, {70, 7, 8, 0}},
                                            {{3, 16, 17, 0}, {276, 30, 37, 0}, {1720, 10, 33, 0}},
                                            {{0, 1, 3, 0}}};
static const int IMAGE_COUNTS[KINDS] = {0, 2, 2, 3, 1};

static batch pack(rig *self, const attention_spec *spec, const int counts[KINDS], history *past) {
  static const int32_t tokens[STEP_TOKENS];
  bool has_images = spec->bidirectional || spec->rope.axes.by_row;
  step_sequence sequences[SEQUENCES];
  step plan = {.sequences = sequences};
  for (int s = 0; s < SEQUENCES; s++) {
    int count = counts[MIN(s, KINDS - 1)], position = past->positions[s];
    if (!count) continue;
    past->positions[s] += count;
    for (int i = DIVIDE_UP(position, PAGE_TOKENS); i * PAGE_TOKENS < position + count; i++) {
      past->tables[s][i] = past->pages_taken++ * 47 % PAGES;
    }
    sequences[plan.sequence_count++] =
        (step_sequence){.slot = s,
                        .position = position,
                        .token_count = count,
                        .tokens = tokens,
                        .pages = {past->tables[s]},
                        .images = IMAGES[MIN(s, KINDS - 1)],
                        .image_count = has_images * IMAGE_COUNTS[MIN(s, KINDS - 1)]};
  }
  assert_true(past->pages_taken <= PAGES);
  runner_capacity capacity = {.slots = SEQUENCES,
                              .context = SEQUENCE_PAGES * PAGE_TOKENS,
                              .step_tokens = STEP_TOKENS,
                              .pool_count = 1,
                              .pools = {{.window = spec->window}},
                              .images.bidirectional = spec->bidirectional};
  return rig_batch(self, &plan, &capacity);
}

// Gemma's kind has norms and a scale of 1; the others have sinks and a scale on the rotation.
static void describe(rig *self, attention_spec *spec) {
  int size = spec->head_size;
  if (!spec->rope.size) spec->rope.size = size;
  spec->rope.frequencies = random_vector(self->made, spec->rope.size / 2, 0.5F, 0.5F);
  if (spec->value_norm) {
    spec->query_norm = random_vector(self->made, size, 1.5F / sqrtf(size), 0.02F);
    spec->key_norm = random_vector(self->made, size, 1, 0.3F);
    spec->scale = spec->rope.scale = 1;
  } else {
    spec->sinks = random_vector(self->made, spec->heads, 2, 3);
    spec->scale = 1 / sqrtf(size);
    spec->rope.scale = 1.1F;
  }
}

static void attend(rig *self, const void *details) {
  const scene *asked = details;
  attention_spec own = asked->shape, *spec = &own;
  describe(self, spec);
  attention_spec sharing = own;
  sharing.shares_kv = true;
  rig_start(self);
  operand *cache = rig_output(self, PAGES * attention_page_bytes(spec, 1));
  history past = {0};
  for (size_t i = 0; i < COUNT_OF(STEPS); i++) {
    batch work = pack(self, spec, STEPS[i], &past);
    size_t count = (size_t)work.token_count * spec->heads * spec->head_size;
    attend_op op = {&work,
                    spec,
                    1e-3F,
                    0,
                    rig_random_sums(self, work.token_count * attention_input_width(spec), 2),
                    cache,
                    rig_output(self, count),
                    asked->fp8_cache,
                    false};
    own.sees_block = asked->shape.sees_block && work.longest_query_block <= DECODE_ROW_LIMIT;
    run_op(self->device, op_attend(op));
    rig_show(self, op.output, OPERANDS, count, ATTENDED);
    if (!asked->shape.rope.size) continue;
    op.spec = &sharing;
    op.qkv = rig_random_sums(self, count, 2);
    run_op(self->device, op_attend(op));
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
    SCENE(false, .heads = 32, .kv_heads = 2, .head_size = 128, .window = 40, .sees_block = true),
    // With images: Gemma's text, a tower's heads, and Qwen's text.
    SCENE(false, .heads = 16, .kv_heads = 8, .head_size = 256, .window = 1024,
          .bidirectional = true),
    SCENE(true, .heads = 4, .kv_heads = 2, .head_size = 64, .window = 48, .bidirectional = true),
    SCENE(false, .heads = 16, .kv_heads = 16, .head_size = 72, .bidirectional = true,
          .rope = {.axes = {0x3ffff, 0xffffc0000}}),
    SCENE(false, .heads = 16, .kv_heads = 2, .head_size = 256,
          .rope = {.size = 64, .axes = {0x92492492, 0x24924924}}),
    // Other queries then read these caches too.
    SCENE(false, .heads = 8, .kv_heads = 2, .head_size = 256, .rope = {.size = 64},
          .value_norm = true),
    SCENE(false, .heads = 4, .kv_heads = 4, .head_size = 72, .window = 100,
          .rope = {.size = 48, .growth = 0.1F, .growth_period = 30}),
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
