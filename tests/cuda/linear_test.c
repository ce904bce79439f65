// Products and the embedding: every encoding, in every role, through every kernel.
#include "cuda/cuda.h"
#include "tests/backend/run_op.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

// Rows have length 1 and inputs are within 1, so rounding each weight moves a sum by about 0.001.
static const tolerance ROUNDED_SUMS = {0.008F, 0};
static const tolerance EXACT_SUMS = {1e-4F, 0};
static const tolerance GATED = {0.02F, BF16_ROUNDING};

// Either side of each kernel's tile of inputs, and of each change of kernel.
static const int TOKEN_COUNTS[] = {1, 2, 8, 9, 14, 28, 33, 65, 97, 150, 290};

// Either side of where cuBLASLt and the FP8 kernel with clusters take over.
static const int LARGE_COUNTS[] = {1000, 1211};
enum { TOP_K = 3 };

typedef struct {
  matrix_recipe recipe;
  tolerance allowed;
  int experts;  // of which a bank may hold a part
  index_range held;
  activation_kind activations;
  int most_tokens;  // 0: any
  bool large;
  bool rounds, squares;
} product;

// Each 64 have a size of their own, so that no two inputs or groups can share a scale unnoticed.
static const operand *uneven_operands(rig *self, size_t count) {
  float *values = random_floats(self->made, count, 0, 1);
  const float *sizes = random_floats(self->made, count / 64 + 1, 0, 1);
  uint16_t *halves = random_weights_hold(self->made, count, sizeof *halves);
  for (size_t i = 0; i < count; i++) {
    float value = values[i] * sizes[i / 64];
    memcpy(&halves[i], (uint8_t *)&value + sizeof *halves, sizeof *halves);
  }
  encoding_widen(NUMBER_BF16, (uint8_t *)halves, (int)count, values);
  size_t item_bytes = self->device->operand_bytes;
  return rig_bytes(self, item_bytes == sizeof(float) ? (void *)values : halves, count * item_bytes);
}

static void multiply(rig *self, const void *details) {
  const product *job = details;
  matrix *weights = random_matrix(self->made, &job->recipe);
  bool routed = weights->bank > 1;
  bool gated = weights->gate.kind != GATE_NONE;
  routing_spec routing = {job->experts, TOP_K, .held = job->held};
  for (matrix_part *part = weights->parts; part < weights->parts + weights->part_count; part++) {
    part->activations = job->activations;
    part->activations_asked = job->activations;
  }
  rig_start(self);
  for (size_t i = 0; i < (job->large ? COUNT_OF(LARGE_COUNTS) : COUNT_OF(TOKEN_COUNTS)); i++) {
    int tokens = job->large ? LARGE_COUNTS[i] : TOKEN_COUNTS[i];
    if (job->most_tokens && tokens > job->most_tokens) break;
    size_t rows = routed ? tokens * TOP_K : tokens;
    route_op routes = {tokens, &routing, NULL, rig_output(self, rows), rig_output(self, rows)};
    if (routed) {
      float *scores = random_floats(self->made, tokens * job->experts, 0, 1);
      for (int t = 0; t < tokens; t++) scores[t * job->experts] += 1;  // a crowded expert
      routes.scores = rig_bytes(self, scores, tokens * job->experts * sizeof(float));
    }
    size_t outputs = rows * weights->rows / (gated ? 2 : 1);
    size_t inputs = (gated || job->squares ? (size_t)tokens : rows) * weights->columns;
    const operand *input =
        job->activations ? uneven_operands(self, inputs) : rig_random_operands(self, inputs);
    linear_op op = {tokens,
                    weights,
                    input,
                    rig_output(self, outputs),
                    routed ? routes : (route_op){0},
                    .rounds = job->rounds,
                    .squares = job->squares};
    // The second product finds the routes complete, and need not wait for the first. With few
    // tokens it may share the launch of that one.
    linear_op twin = op;
    twin.output = rig_output(self, outputs);
    any_op ops[] = {op_route(routes), op_linear(op), op_linear(twin)};
    assert_ok(self->device->reserve(self->device, ops + !routed, 2 + routed));
    self->device->run(self->device, ops + !routed, 2 + routed, NO_GRAPH);
    rig_show(self, twin.output, linear_activates(&op) || op.rounds ? OPERANDS : SUMS, outputs,
             job->allowed);
    rig_show(self, op.output, linear_activates(&op) || op.rounds ? OPERANDS : SUMS, outputs,
             job->allowed);
  }
}

static void check_product(matrix_recipe recipe, tolerance allowed) {
  assert_twins_agree(multiply, &(product){recipe, allowed, recipe.bank, .held = {0}},
                     encoding_describe(&recipe.parts[0].encoding).text);
}

// Whether a BF16 holds each of its weights, before the row's scale.
static bool widens_exactly(const encoding *scheme) {
  if (scheme->code_bits >= 16) return scheme->code == NUMBER_BF16;
  return scheme->scale == NUMBER_NONE || scheme->scale == NUMBER_E4M3 ||
         scheme->scale == NUMBER_E8M0;
}

static const encoding *const END = SAMPLE_ENCODINGS + SAMPLE_ENCODING_COUNT;

static void look_up(rig *self, const void *details) {
  matrix *table = random_matrix(self->made, details);
  rig_start(self);
  batch_token *tokens = random_weights_hold(self->made, table->rows, sizeof(batch_token));
  for (int i = 0; i < table->rows; i++) tokens[i] = (batch_token){.id = i};
  batch work = {.token_count = table->rows,
                .tokens = rig_bytes(self, tokens, table->rows * sizeof *tokens)};
  size_t count = (size_t)table->rows * table->columns;
  embed_op op = {&work, table, 3, rig_output(self, count), .adds = false};
  run_op(self->device, op_embed(op));
  // The slack covers a weight whose offset all but cancels it, and a scale's rounded remainder.
  tolerance allowed = {2e-6F, 1.01F * BF16_ROUNDING};
  rig_show(self, op.hidden, SUMS, count,
           widens_exactly(&table->parts[0].encoding) ? (tolerance){0, 1e-6F} : allowed);
}

TEST(each_weight_is_rounded_at_most_once) {
  for (const encoding *scheme = SAMPLE_ENCODINGS; scheme < END; scheme++) {
    matrix_recipe recipe = {
        .columns = 1120, .parts = {{37, *scheme}}, .ordered = scheme->has_zeros};
    assert_twins_agree(look_up, &recipe, encoding_describe(scheme).text);
  }
}

TEST(each_encoding_works_as_packed_projections) {
  for (const encoding *scheme = SAMPLE_ENCODINGS; scheme < END; scheme++) {
    check_product(
        (matrix_recipe){
            .columns = 608, .parts = {{72, *scheme}, {24, *scheme}, {37, *scheme}}, .biased = true},
        widens_exactly(scheme) ? EXACT_SUMS : ROUNDED_SUMS);
  }
}

TEST(each_encoding_works_as_a_gated_bank) {
  for (const encoding *scheme = SAMPLE_ENCODINGS; scheme < END; scheme++) {
    check_product((matrix_recipe){.bank = 17,
                                  .columns = 288,
                                  .parts = {{72, *scheme}, {72, *scheme}},
                                  .biased = true,
                                  .gate = {GATE_SILU + (scheme - SAMPLE_ENCODINGS) % 3, 0.7F}},
                  GATED);
  }
}

TEST(gemma_shapes) {
  encoding dense = SAMPLE_ENCODINGS[LIKE_BF16];
  encoding nvfp4 = SAMPLE_ENCODINGS[LIKE_NVFP4];
  gating gelu = {GATE_GELU_TANH, 0};
  check_product((matrix_recipe){1, 2816, {{2112, dense}, {2112, dense}}, .gate = gelu}, GATED);
  check_product((matrix_recipe){8, 2816, {{704, nvfp4}, {704, nvfp4}}, .gate = gelu}, GATED);
  check_product((matrix_recipe){8, 704, {{2816, nvfp4}}, .biased = false}, EXACT_SUMS);
}

// A lone token may have all of its experts among those held, or none.
TEST(a_bank_may_hold_some_of_the_experts) {
  encoding nvfp4 = SAMPLE_ENCODINGS[LIKE_NVFP4];
  const index_range shares[] = {{0, 2}, {5, 2}, {14, 2}, {0, 12}};
  for (const index_range *held = shares; held < shares + COUNT_OF(shares); held++) {
    matrix_recipe up = {held->count, 1024, {{704, nvfp4}, {704, nvfp4}}, .gate = {GATE_SILU, 0}};
    matrix_recipe down = {held->count, 704, {{1024, nvfp4}}, .biased = true};
    assert_twins_agree(multiply, &(product){up, GATED, 16, .held = *held}, "gate and up");
    assert_twins_agree(multiply, &(product){down, EXACT_SUMS, 16, .held = *held}, "down");
  }
}

TEST(blocks_split_the_columns_of_a_wide_matrix) {
  encoding q4 = SAMPLE_ENCODINGS[LIKE_Q4_K];
  encoding q6 = SAMPLE_ENCODINGS[LIKE_Q6_K];
  check_product((matrix_recipe){1, 4352, {{1100, q4}, {1032, q6}}, .biased = true}, ROUNDED_SUMS);
  check_product((matrix_recipe){1, 4352, {{600, q4}, {600, q4}}, .gate = {GATE_SILU, 0}}, GATED);
}

// As in the down projection of a large dense model.
TEST(few_long_tiles_are_shared_evenly) {
  product jobs[] = {
      {{1, 10240, {{2560, SAMPLE_ENCODINGS[LIKE_BF16]}}, .biased = false}, .allowed = ROUNDED_SUMS},
      {{1, 17408, {{3072, SAMPLE_ENCODINGS[LIKE_FP8_BLOCKS]}}, .biased = false},
       .allowed = ROUNDED_SUMS},
  };
  for (product *job = jobs; job < jobs + COUNT_OF(jobs); job++) {
    job->most_tokens = 8;
    assert_twins_agree(multiply, job, "a long product");
  }
}

TEST(two_segments_share_a_launch) {
  encoding q6 = SAMPLE_ENCODINGS[LIKE_Q6_K];
  for (int first = LIKE_Q4_K; first <= LIKE_Q5_K; first++) {
    encoding own = SAMPLE_ENCODINGS[first];
    check_product((matrix_recipe){1, 2048, {{4096, own}, {512, own}, {512, q6}}, .biased = true},
                  ROUNDED_SUMS);
    check_product((matrix_recipe){1, 512, {{18, own}, {5000, q6}}, .biased = false}, ROUNDED_SUMS);
    check_product((matrix_recipe){1, 768, {{200, own}, {200, q6}}, .gate = {GATE_SILU, 0}}, GATED);
  }
}

TEST(inputs_may_be_too_long_for_shared_memory) {
  encoding q8 = SAMPLE_ENCODINGS[LIKE_Q8_0];
  check_product((matrix_recipe){1, 28672, {{20, q8}}, .biased = true}, ROUNDED_SUMS);
  check_product((matrix_recipe){4, 28672, {{20, q8}}, .biased = true}, ROUNDED_SUMS);
}

TEST(narrow_codes_pair_their_stages) {
  for (const encoding *scheme = SAMPLE_ENCODINGS; scheme < END; scheme++) {
    if (scheme->code_bits >= 4) continue;
    matrix_recipe tall = {.columns = 1088, .parts = {{50000, *scheme}}};
    assert_twins_agree(multiply, &(product){tall, ROUNDED_SUMS, .most_tokens = 2},
                       encoding_describe(scheme).text);
  }
}

TEST(a_tall_matrix_takes_many_rounds) {
  check_product((matrix_recipe){.columns = 64, .parts = {{65600, SAMPLE_ENCODINGS[LIKE_Q4_K]}}},
                ROUNDED_SUMS);
  check_product((matrix_recipe){.columns = 96, .parts = {{20003, SAMPLE_ENCODINGS[LIKE_Q8_0]}}},
                ROUNDED_SUMS);
}

TEST(parts_may_differ_in_encoding_and_in_order) {
  encoding awq = SAMPLE_ENCODINGS[LIKE_AWQ];
  encoding q6 = SAMPLE_ENCODINGS[LIKE_Q6_K];
  encoding dense = SAMPLE_ENCODINGS[LIKE_F16];
  gating silu = {GATE_SILU, 0};
  for (int ordered = 0; ordered < 2; ordered++) {
    check_product(
        (matrix_recipe){1, 256, {{50, awq}, {48, dense}, {16, q6}}, ordered, .biased = true},
        ROUNDED_SUMS);
    check_product((matrix_recipe){1, 256, {{40, dense}, {40, q6}}, ordered, true, silu}, GATED);
    check_product((matrix_recipe){5, 256, {{40, awq}, {40, q6}}, ordered, true, silu}, GATED);
    check_product((matrix_recipe){5, 256, {{50, awq}}, ordered, .biased = true}, ROUNDED_SUMS);
  }
}

TEST(each_encoding_is_unpacked_for_long_prompts) {
  for (const encoding *scheme = SAMPLE_ENCODINGS; scheme < END; scheme++) {
    product jobs[] = {
        {{1, 352, {{37, *scheme}}, scheme->has_zeros, .biased = true}, .allowed = ROUNDED_SUMS},
        {{1, 2112, {{24, *scheme}, {24, *scheme}}, .gate = {GATE_SILU, 0}}, .allowed = GATED},
    };
    for (product *job = jobs; job < jobs + COUNT_OF(jobs); job++) {
      job->large = true;
      assert_twins_agree(multiply, job, encoding_describe(scheme).text);
    }
  }
}

TEST(a_bank_may_round_its_sums) {
  matrix_recipe down = {17, 288, {{136, SAMPLE_ENCODINGS[LIKE_NVFP4]}}, .biased = true};
  assert_twins_agree(multiply, &(product){down, {1e-4F, BF16_ROUNDING}, 17, .rounds = true},
                     "down");
}

TEST(a_product_may_square_its_sums) {
  const matrix_recipe recipes[] = {
      {17, 288, {{136, SAMPLE_ENCODINGS[LIKE_NVFP4]}}, .biased = true},
      {1, 2112, {{136, SAMPLE_ENCODINGS[LIKE_NVFP4]}}, .biased = true},
      {1, 288, {{136, SAMPLE_ENCODINGS[LIKE_BF16]}}, .biased = false},
  };
  for (size_t i = 0; i < 2 * COUNT_OF(recipes); i++) {
    // Squaring doubles the error of the sums that cuBLASLt has rounded.
    product job = {recipes[i / 2],
                   {0.02F, 4 * BF16_ROUNDING},
                   recipes[i / 2].bank,
                   .large = i % 2,
                   .squares = true};
    assert_twins_agree(multiply, &job, "up");
  }
}

TEST(rarer_scales_and_groups) {
  const encoding schemes[] = {
      {NUMBER_UNSIGNED, 4, NUMBER_F32, 96, .has_zeros = true},
      {NUMBER_UNSIGNED, 4, NUMBER_F16, 48, .zero = 8},
      {NUMBER_UNSIGNED, 4, NUMBER_BF16, 96, .has_offsets = true},
      {NUMBER_UNSIGNED, 5, .zero = 16},
      {NUMBER_UNSIGNED, 8, NUMBER_BF16, 608, .has_zeros = true},
      {NUMBER_UNSIGNED, 8, NUMBER_F32, 64, .has_offsets = true},
      {NUMBER_UNSIGNED, 6, NUMBER_F16, 64, .has_offsets = true},
      {NUMBER_UNSIGNED, 5, NUMBER_INT8, 32, .has_offsets = true},
      {NUMBER_E5M2, 8, NUMBER_BF16, .group = 128},
      {NUMBER_E4M3, 8, NUMBER_F16, .group = 32},
  };
  for (size_t i = 0; i < COUNT_OF(schemes); i++) {
    check_product((matrix_recipe){.columns = 608, .parts = {{40, schemes[i]}}}, ROUNDED_SUMS);
  }
}

// The CPU rounds the inputs in the same way, which moves a sum by about 0.008. What is left comes
// from the tensor cores, whose FP8 sums keep about 14 bits.
TEST(inputs_may_be_quantized_to_fp8) {
  if (cuda_device_count() == 0) skip();
  backend *device = gpu_backend();
  bool able = cuda_multiplies_fp8(device);
  device->destroy(device);
  if (!able) skip();
  const tolerance sums = {0.002F, 0.002F}, gated = {0.005F, 2 * BF16_ROUNDING};
  const struct {
    encoding scheme;
    activation_kind activations;
  } cases[] = {
      {SAMPLE_ENCODINGS[LIKE_FP8_ROWS], ACTIVATIONS_FP8_PER_TOKEN},
      {SAMPLE_ENCODINGS[LIKE_MXFP4], ACTIVATIONS_FP8_PER_TOKEN},
      {SAMPLE_ENCODINGS[LIKE_FP8_BLOCKS], ACTIVATIONS_FP8_PER_GROUP},
      {SAMPLE_ENCODINGS[LIKE_FP8_ROWS], ACTIVATIONS_FP8_PER_GROUP},
      {{NUMBER_E4M3, 8, NUMBER_BF16, .group = 128}, ACTIVATIONS_FP8_PER_TOKEN},
      {{NUMBER_E4M3, 8, NUMBER_E8M0, .group = 128}, ACTIVATIONS_FP8_PER_GROUP},
  };
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    encoding own = cases[i].scheme;
    product jobs[] = {
        {{1, 416, {{2000, own}, {77, own}}, .biased = true}, .allowed = sums},
        {{1, 416, {{2000, own}, {80, own}}, .biased = false}, .allowed = sums},
        {{1, 416, {{1104, own}, {1104, own}}, .gate = {GATE_SILU, 0}}, .allowed = gated},
        {{17, 2336, {{72, own}, {72, own}}, false, true, {GATE_SILU, 0}}, gated, .experts = 17},
        {{12, 288, {{400, own}}, .biased = true}, sums, 16, .held = {2, 12}},
        {{3, 704, {{136, own}, {136, own}}, .gate = {GATE_SILU, 0}}, gated, .experts = 3},
        {{2, 288, {{272, own}}, .biased = true}, sums, 3, .held = {1, 2}},
    };
    for (product *job = jobs; job < jobs + COUNT_OF(jobs); job++) {
      job->activations = cases[i].activations;
      job->large = true;
      assert_twins_agree(multiply, job, encoding_describe(&own).text);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_weight_is_rounded_at_most_once),
      cmocka_unit_test(each_encoding_works_as_packed_projections),
      cmocka_unit_test(each_encoding_works_as_a_gated_bank),
      cmocka_unit_test(gemma_shapes),
      cmocka_unit_test(a_bank_may_hold_some_of_the_experts),
      cmocka_unit_test(blocks_split_the_columns_of_a_wide_matrix),
      cmocka_unit_test(few_long_tiles_are_shared_evenly),
      cmocka_unit_test(two_segments_share_a_launch),
      cmocka_unit_test(inputs_may_be_too_long_for_shared_memory),
      cmocka_unit_test(narrow_codes_pair_their_stages),
      cmocka_unit_test(a_tall_matrix_takes_many_rounds),
      cmocka_unit_test(parts_may_differ_in_encoding_and_in_order),
      cmocka_unit_test(each_encoding_is_unpacked_for_long_prompts),
      cmocka_unit_test(a_bank_may_round_its_sums),
      cmocka_unit_test(a_product_may_square_its_sums),
      cmocka_unit_test(rarer_scales_and_groups),
      cmocka_unit_test(inputs_may_be_quantized_to_fp8),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
