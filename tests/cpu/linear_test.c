// Products and embeddings against sums in double precision, on every instruction set.
#include <math.h>

#include "base/memory.h"
#include "cpu/cpu.h"
#include "tests/backend/random_weights.h"
#include "tests/backend/run_op.h"
#include "tests/support/check.h"

static double gated(gating how, double gate, double up) {
  if (how.kind == GATE_SILU) return gate / (1 + exp(-gate)) * up;
  if (how.kind == GATE_GELU_TANH) {
    return gate / 2 * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * pow(gate, 3)))) * up;
  }
  gate = fmin(gate, how.limit);
  return gate / (1 + exp(-1.702 * gate)) * (fmax(-how.limit, fmin(up, how.limit)) + 1);
}

static double exact_sum(const matrix *weights, int expert, int row, const float *input) {
  float decoded[weights->columns];
  random_matrix_row(weights, expert, row, decoded);
  double sum = weights->bias ? weights->bias[expert * weights->rows + row] : 0;
  for (int k = 0; k < weights->columns; k++) sum += (double)decoded[k] * input[k];
  return sum;
}

static int width_of(const matrix *weights) {
  return weights->gate.kind ? weights->rows / 2 : weights->rows;
}

static void check_row(const matrix *weights, int expert, const float *input, const float *output) {
  int width = width_of(weights);
  for (int n = 0; n < width; n++) {
    double expected = exact_sum(weights, expert, n, input);
    if (weights->gate.kind) {
      expected = gated(weights->gate, expected, exact_sum(weights, expert, width + n, input));
    }
    if (!(fabs(output[n] - expected) < 1e-5)) {
      fail_msg("%s, row %d: %g, not %g", encoding_describe(&weights->parts[0].encoding).text, n,
               output[n], expected);
    }
  }
}

// Also checks that the last token's bits are the same when it runs alone.
static void check_product(backend *device, const matrix_recipe *recipe, int tokens) {
  random_weights *made = random_weights_create(tokens);
  matrix *weights = random_matrix(made, recipe);
  assert_ok(device->place(device, &weights, 1));
  size_t top_k = recipe->bank ? 2 : 1, rows = tokens * top_k, width = width_of(weights);
  size_t sharing = recipe->gate.kind ? top_k : 1;
  int32_t experts[rows];
  uint64_t seed = 1;
  for (size_t i = 0; i < rows; i++) experts[i] = random_below(&seed, weights->bank);
  route_op routes = {tokens, &(routing_spec){.top_k = top_k}, .experts = experts};

  float *input = random_floats(made, rows / sharing * weights->columns, 0, 1.7F);
  float *output = random_floats(made, rows * width, NAN, 0);
  linear_op op = {tokens, weights, (operand *)input, .output = output};
  if (recipe->bank) op.routes = routes;
  run_op(device, op_linear(op));
  for (size_t i = 0; i < rows; i++) {
    check_row(weights, experts[i], input + i / sharing * weights->columns, output + i * width);
  }

  size_t last = rows - top_k;
  op.rows = op.routes.rows = 1;
  if (recipe->bank) op.routes.experts += last;
  op.input = (operand *)(input + last / sharing * weights->columns);
  op.output = random_floats(made, top_k * width, NAN, 0);
  run_op(device, op_linear(op));
  assert_memory_equal(op.output, output + last * width, top_k * width * sizeof(float));
  random_weights_destroy(made);
}

static void check_on_every_level(void (*check)(backend *, const matrix_recipe *, int),
                                 matrix_recipe recipe, int tokens) {
  for (cpu_level level = CPU_BASELINE; level <= cpu_best_level(); level++) {
    backend *device = cpu_backend_create_with(level, 3);
    check(device, &recipe, tokens);
    device->destroy(device);
  }
}

// 592 columns span several chunks, and end in a short group.
TEST(multiplies_by_every_encoding) {
  for (int i = 0; i < SAMPLE_ENCODING_COUNT; i++) {
    matrix_recipe recipe = {.columns = 592, .parts = {{37, SAMPLE_ENCODINGS[i]}}};
    check_on_every_level(check_product, recipe, 3);
  }
}

// Groups that cross the edges of chunks, and zeros whose product with the scale is rounded.
TEST(multiplies_by_uncommon_groups) {
  const encoding schemes[] = {
      {NUMBER_UNSIGNED, 7, NUMBER_F32, 48, .has_zeros = true},
      {NUMBER_UNSIGNED, 8, NUMBER_BF16, 400, .has_zeros = true, .has_offsets = true},
      {NUMBER_E2M1, 4, NUMBER_F16, 80, .has_offsets = true},
  };
  for (size_t i = 0; i < COUNT_OF(schemes); i++) {
    matrix_recipe recipe = {.columns = 848, .parts = {{37, schemes[i]}}};
    check_on_every_level(check_product, recipe, 20);
  }
}

TEST(takes_any_width_and_any_number_of_tokens) {
  for (int tokens = 1; tokens < 20; tokens++) {
    matrix_recipe recipe = {.columns = 5 * tokens,
                            .parts = {{tokens, SAMPLE_ENCODINGS[LIKE_BF16]}}};
    check_on_every_level(check_product, recipe, tokens);
  }
}

TEST(joins_parts_of_unlike_encodings_and_orders) {
  matrix_recipe recipe = {
      .columns = 64,
      .parts = {{300, SAMPLE_ENCODINGS[LIKE_AWQ]},
                {9, SAMPLE_ENCODINGS[LIKE_F16]},
                {33, SAMPLE_ENCODINGS[LIKE_NVFP4]}},
      .ordered = true,
      .biased = true,
  };
  check_on_every_level(check_product, recipe, 7);
}

// Each expert gets more tokens than fit in one bundle.
TEST(routes_tokens_through_banks_with_every_gate) {
  for (gate_kind kind = GATE_NONE; kind <= GATE_CLAMPED; kind++) {
    matrix_recipe recipe = {
        .bank = 3,
        .columns = 32,
        .parts = {{10, SAMPLE_ENCODINGS[LIKE_NVFP4]}, {10, SAMPLE_ENCODINGS[LIKE_Q4_0]}},
        .ordered = kind != GATE_SILU,
        .biased = true,
        .gate = {kind, 0.8F},
    };
    check_on_every_level(check_product, recipe, 220);
  }
}

static void check_embedding(backend *device, const matrix_recipe *recipe, int count) {
  random_weights *made = random_weights_create(5);
  matrix *table = random_matrix(made, recipe);
  assert_ok(device->place(device, &table, 1));
  batch_token tokens[count];
  for (int i = 0; i < count; i++) tokens[i] = (batch_token){.id = i};
  float hidden[count][table->columns], row[table->columns];
  batch work = {.token_count = count, .tokens = tokens};
  run_op(device, op_embed((embed_op){&work, table, 53, hidden[0], .adds = false}));
  for (int i = 0; i < count; i++) {
    random_matrix_row(table, 0, i, row);
    for (int k = 0; k < table->columns; k++) assert_true(fabs(hidden[i][k] - 53.0 * row[k]) < 1e-5);
  }
  random_weights_destroy(made);
}

TEST(embeds_from_every_encoding) {
  for (int i = 0; i < SAMPLE_ENCODING_COUNT; i++) {
    matrix_recipe recipe = {.columns = 288, .parts = {{40, SAMPLE_ENCODINGS[i]}}, .ordered = i % 2};
    check_on_every_level(check_embedding, recipe, 40);
  }
}

static status read_badly(const matrix_part *part, int expert, int first, int count, planes out) {
  (void)part, (void)expert, (void)first, (void)count, (void)out;
  return failure(STATUS_DATA_LOSS, "a bad scale");
}

TEST(reports_weights_that_it_cannot_place) {
  backend *device = cpu_backend_create();
  matrix weights = {.bank = 4, .rows = 999, .columns = 1024, .part_count = 1};
  weights.parts[0] = (matrix_part){SAMPLE_ENCODINGS[LIKE_F32], weights.rows, .read = read_badly};
  assert_status(device->place(device, &(matrix *){&weights}, 1), STATUS_DATA_LOSS, "a bad scale");
  weights.bank = 1 << 30;
  assert_status(device->place(device, &(matrix *){&weights}, 1), STATUS_RESOURCE_EXHAUSTED,
                "are available");
  device->destroy(device);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(multiplies_by_every_encoding),
      cmocka_unit_test(multiplies_by_uncommon_groups),
      cmocka_unit_test(takes_any_width_and_any_number_of_tokens),
      cmocka_unit_test(joins_parts_of_unlike_encodings_and_orders),
      cmocka_unit_test(routes_tokens_through_banks_with_every_gate),
      cmocka_unit_test(embeds_from_every_encoding),
      cmocka_unit_test(reports_weights_that_it_cannot_place),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
