// Add-norm and routing against their definitions in double precision.
#include <math.h>

#include "cpu/cpu.h"
#include "tests/backend/random_weights.h"
#include "tests/backend/run_op.h"
#include "tests/support/check.h"

enum { ROWS = 3, WIDTH = 37, ADDENDS = 4, EXPERTS = 6, TOP_K = 3 };
static const float EPSILON = 0.01F;

static void exact_norm(double values[WIDTH], const vector *weight) {
  double squares = 0;
  for (int i = 0; i < WIDTH; i++) squares += values[i] * values[i];
  for (int i = 0; i < WIDTH; i++) values[i] *= weight->values[i] / sqrt(squares / WIDTH + EPSILON);
}

static void assert_near(const void *actual, const double *expected, int count) {
  for (int i = 0; i < count; i++)
    assert_true(fabs(((const float *)actual)[i] - expected[i]) < 2e-6);
}

static void run_add_norm(const add_norm_op *op) {
  backend *device = cpu_backend_create();
  run_op(device, op_add_norm(*op));
  device->destroy(device);
}

TEST(add_norms_two_branches) {
  random_weights *made = random_weights_create(1);
  float (*before)[WIDTH] = (void *)random_floats(made, ROWS * WIDTH, 0, 1);
  float (*dense)[WIDTH] = (void *)random_floats(made, ROWS * WIDTH, 0, 1);
  float (*experts)[ADDENDS][WIDTH] = (void *)random_floats(made, ROWS * ADDENDS * WIDTH, 0, 1);
  float (*weights)[ADDENDS] = (void *)random_floats(made, ROWS * ADDENDS, 0.5F, 0.5F);
  float hidden[ROWS][WIDTH], output[ROWS][WIDTH];
  memcpy(hidden, before, sizeof hidden);
  add_norm_op op = {ROWS, WIDTH, EPSILON, hidden[0], .branch_scale = 0.7F, .scalar = 0.9F};
  op.branches[0] = (add_norm_branch){.sums = dense[0], .addends = 1};
  op.branches[1] = (add_norm_branch){experts[0][0], ADDENDS, weights[0],
                                     random_vector(made, WIDTH, 1, 1), false};
  op.sum_norm = random_vector(made, WIDTH, 1, 1);
  op.outputs[2] = (add_norm_output){random_vector(made, WIDTH, 1, 1), (operand *)output};
  run_add_norm(&op);
  for (int row = 0; row < ROWS; row++) {
    double sum[WIDTH] = {0};
    for (int i = 0; i < WIDTH; i++) {
      for (int j = 0; j < ADDENDS; j++) sum[i] += (double)weights[row][j] * experts[row][j][i];
    }
    exact_norm(sum, op.branches[1].norm);
    for (int i = 0; i < WIDTH; i++) sum[i] += dense[row][i];
    exact_norm(sum, op.sum_norm);
    for (int i = 0; i < WIDTH; i++) sum[i] = (before[row][i] + 0.7 * sum[i]) * 0.9;
    assert_near(hidden[row], sum, WIDTH);
    exact_norm(sum, op.outputs[2].norm);
    assert_near(output[row], sum, WIDTH);
  }
  random_weights_destroy(made);
}

TEST(picks_rows_and_leaves_them_as_they_are) {
  random_weights *made = random_weights_create(1);
  float *hidden = random_floats(made, ROWS * WIDTH, 0, 1);
  float output[WIDTH];
  double expected[WIDTH];
  for (int i = 0; i < WIDTH; i++) expected[i] = hidden[2 * WIDTH + i];
  add_norm_op op = {1, WIDTH, EPSILON, hidden, (int32_t[]){2}, .scalar = 5};
  op.outputs[0] = (add_norm_output){random_vector(made, WIDTH, 1, 1), (operand *)output};
  run_add_norm(&op);
  assert_near(hidden + 2 * WIDTH, expected, WIDTH);
  exact_norm(expected, op.outputs[0].norm);
  assert_near(output, expected, WIDTH);
  random_weights_destroy(made);
}

typedef struct {
  int32_t experts[TOP_K];
  float weights[TOP_K];
} routes;

static routes route(const float scores[EXPERTS], routing_spec routing) {
  routes chosen;
  routing.experts = EXPERTS;
  routing.top_k = TOP_K;
  backend *device = cpu_backend_create();
  run_op(device, op_route((route_op){1, &routing, scores, chosen.experts, chosen.weights}));
  device->destroy(device);
  return chosen;
}

TEST(routes_to_the_best_and_ties_to_the_lowest) {
  const float scores[EXPERTS] = {101, 102, 100, 102, 101, 103};
  const float scales[EXPERTS] = {9, 2, 9, 3, 9, 0.5F};
  double e = M_E, chosen = e * e * e + 2 * e * e, all = chosen + 2 * e + 1;
  routes plain = route(scores, (routing_spec){0});
  assert_memory_equal(plain.experts, ((int32_t[]){5, 1, 3}), sizeof plain.experts);
  assert_near(plain.weights, (double[]){e * e * e / all, e * e / all, e * e / all}, TOP_K);
  routes scaled = route(scores, (routing_spec){.renormalize = true, &(vector){.placed = scales}});
  double unit = e * e / chosen;
  assert_near(scaled.weights, (double[]){0.5 * e * unit, 2 * unit, 3 * unit}, TOP_K);
}

// The affinities are 0.9, 0.1, 0.5, 0.5, 0.75 and 0.2, and the bias lifts the last to 0.7.
TEST(a_sigmoid_chooses_by_bias_and_groups_and_weighs_without_them) {
  const float scores[EXPERTS] = {logf(9), -logf(9), 0, 0, logf(3), -logf(4)};
  vector bias = {.placed = (const float[EXPERTS]){[3] = 0.05F, [5] = 0.5F}};
  routing_spec routing = {.sigmoid = true, .selection_bias = &bias, .scale = 2};
  routes chosen = route(scores, routing);
  assert_memory_equal(chosen.experts, ((int32_t[]){0, 4, 5}), sizeof chosen.experts);
  assert_near(chosen.weights, (double[]){1.8, 1.5, 0.4}, TOP_K);

  routing.groups = 3, routing.kept_groups = 2, routing.renormalize = true;  // of 1, 1.05 and 1.45
  chosen = route(scores, routing);
  assert_memory_equal(chosen.experts, ((int32_t[]){4, 5, 3}), sizeof chosen.experts);
  assert_near(chosen.weights, (double[]){1.5 / 1.45, 0.4 / 1.45, 1 / 1.45}, TOP_K);
}

TEST(a_score_that_is_not_finite_spoils_the_weights) {
  const float cases[][EXPERTS] = {
      {1, 2, 3, 4, 5, NAN}, {-INFINITY, 1, 2, 3}, {0, INFINITY}, {NAN, NAN, NAN, NAN, NAN, NAN}};
  for (int i = 0; i < 4; i++) {
    routes chosen = route(cases[i], (routing_spec){.renormalize = true, .sigmoid = i % 2});
    for (int rank = 0; rank < TOP_K; rank++) {
      assert_int_in_range(chosen.experts[rank], 0, EXPERTS - 1);
      assert_true(isnan(chosen.weights[rank]));
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(add_norms_two_branches),
      cmocka_unit_test(picks_rows_and_leaves_them_as_they_are),
      cmocka_unit_test(routes_to_the_best_and_ties_to_the_lowest),
      cmocka_unit_test(a_sigmoid_chooses_by_bias_and_groups_and_weighs_without_them),
      cmocka_unit_test(a_score_that_is_not_finite_spoils_the_weights),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
