// Norms, and the choice of experts.
#include <math.h>

#include "tests/backend/run_op.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

static const tolerance FP32 = {1e-5F, 1e-5F};

static void run_add_norm(rig *self, add_norm_op op) {
  size_t count = (size_t)op.rows * op.width;
  for (int i = 0; i < ADD_NORM_OUTPUTS; i++) op.outputs[i].values = rig_output(self, count);
  run_op(self->device, op_add_norm(op));
  rig_show(self, op.hidden, SUMS, count, FP32);
  for (int i = 0; i < ADD_NORM_OUTPUTS; i++) {
    rig_show(self, op.outputs[i].values, OPERANDS, count, (tolerance){1e-5F, BF16_ROUNDING});
  }
}

static void add_norm(rig *self, const void *details) {
  enum { ADDENDS = 10 };
  int width = ((const int *)details)[0], rows = ((const int *)details)[1];
  const vector *norms[6];
  for (int i = 0; i < 6; i++) norms[i] = random_vector(self->made, width, 1, 0.5F);
  rig_start(self);
  add_norm_branch dense = {rig_random_sums(self, rows * width, 2), 1, NULL, .norm = norms[0]};
  add_norm_branch experts = {rig_random_sums(self, rows * ADDENDS * width, 3), ADDENDS,
                             rig_random_sums(self, rows * ADDENDS, 1), norms[1],
                             .rounded = rows >= LEAST_ROUNDED_ROWS};
  if (experts.rounded)
    experts.sums = (const float *)rig_random_operands(self, rows * ADDENDS * width);
  add_norm_op op = {
      .rows = rows,
      .width = width,
      .epsilon = 0.01F,
      .hidden = rig_random_sums(self, rows * width, 1),
      .branches = {dense, experts},
      .sum_norm = norms[2],
      .branch_scale = 0.7F,
      .scalar = 1.2F,
      .outputs = {{.norm = norms[3]}, {.norm = norms[4]}, {.norm = norms[5]}},
  };
  run_add_norm(self, op);
  op.branches[0].sums = NULL;
  op.branches[0].norm = op.branches[1].norm = op.sum_norm = op.outputs[0].norm = NULL;
  run_add_norm(self, op);
  op.branches[1] = (add_norm_branch){0};
  op.rows = 3;
  op.pick = rig_bytes(self, (int32_t[]){2, 0, 2}, op.rows * sizeof(int32_t));
  run_add_norm(self, op);
}

TEST(add_norms_agree_at_each_width) {
  const int widths[] = {8, 576, 2816, 3080, 4096, 5376, 16384};
  for (size_t i = 0; i < COUNT_OF(widths); i++) {
    assert_twins_agree(add_norm, (int[]){widths[i], 3}, "add-norm of a few rows");
    if (i % 2 == 0) assert_twins_agree(add_norm, (int[]){widths[i], 129}, "add-norm of many rows");
  }
  assert_twins_agree(add_norm, (int[]){2816, LEAST_ROUNDED_ROWS}, "add-norm of rounded sums");
  assert_twins_agree(add_norm, (int[]){7168, LEAST_ROUNDED_ROWS}, "add-norm of rounded sums");
}

static void qk_norm(rig *self, const void *details) {
  enum { ROWS = 3 };
  const int *lengths = details;
  int width = lengths[0] + 2 * lengths[1];
  qk_norm_spec spec;
  for (int i = 0; i < QK_PARTS; i++) {
    spec.weights[i] = random_vector(self->made, lengths[i], 1, 0.5F);
    spec.shares[i] = 0.5F / (float)lengths[i];
  }
  rig_start(self);
  for (int at_once = 0; at_once < 2; at_once++) {
    qk_norm_op op = {ROWS,
                     width,
                     &spec,
                     0.01F,
                     rig_random_sums(self, ROWS * width, 2),
                     rig_output(self, ROWS * QK_PARTS),
                     .measures = true,
                     .scales = at_once};
    run_op(self->device, op_qk_norm(op));
    op.measures = false, op.scales = true;
    if (!at_once) run_op(self->device, op_qk_norm(op));
    rig_show(self, op.mean_squares, SUMS, ROWS * QK_PARTS, FP32);
    rig_show(self, op.qkv, SUMS, ROWS * width, FP32);
  }
}

TEST(norms_over_all_heads_agree_whole_and_in_halves) {
  const int lengths[][QK_PARTS] = {{6144, 1024}, {768, 128}, {8, 8}, {8200, 2056}};
  for (size_t i = 0; i < COUNT_OF(lengths); i++) assert_twins_agree(qk_norm, lengths[i], "QK norm");
}

static void route(rig *self, const void *details) {
  enum { ROWS = 5 };
  routing_spec routing = *(const routing_spec *)details, *shape = &routing;
  int experts = shape->experts;
  routing.expert_scale = random_vector(self->made, experts, 1, 0.5F);
  if (routing.sigmoid) routing.selection_bias = random_vector(self->made, experts, 0, 0.3F);
  rig_start(self);
  float *scores = random_floats(self->made, ROWS * experts, 0, 4);
  for (int i = 0; i < experts; i++) scores[i] = truncf(scores[i] / 3);  // ties, and both zeros
  scores[ROWS * experts - 2] = NAN;
  size_t count = ROWS * shape->top_k;
  route_op op = {ROWS, &routing, rig_bytes(self, scores, ROWS * experts * sizeof(float)),
                 rig_output(self, count), rig_output(self, count)};
  run_op(self->device, op_route(op));
  rig_show(self, op.weights, SUMS, count, FP32);
  rig_show(self, op.experts, INTEGERS, count - shape->top_k, (tolerance){0});
}

TEST(routes_agree_with_ties_and_a_nan) {
  const routing_spec shapes[] = {
      {128, 8, .renormalize = true},
      {8, .top_k = 2},
      {60, 60, .renormalize = true},
      {1024, .top_k = 10},
      {256, 8, true, .sigmoid = true, .groups = 8, .kept_groups = 4, .scale = 2.5F},
      {160, 8, true, .sigmoid = true, .scale = 2.5F},
      {70, 6, .sigmoid = true, .scale = 1},
  };
  for (size_t i = 0; i < COUNT_OF(shapes); i++) assert_twins_agree(route, &shapes[i], "route");
}

// Rounding may swap two experts of nearly one score, but hardly moves the weights in their order.
static void add_norm_route(rig *self, const void *details) {
  enum { ROWS = 3, TOP_K = 4 };
  int width = ((const int *)details)[0], experts = ((const int *)details)[1];
  matrix_recipe recipe = {1, width, {{experts, SAMPLE_ENCODINGS[LIKE_BF16]}}, .biased = true};
  matrix *router = random_matrix(self->made, &recipe);
  routing_spec routing = {experts, .top_k = TOP_K};
  if (((const int *)details)[2]) {
    routing.sigmoid = routing.renormalize = true;
    routing.selection_bias = random_vector(self->made, experts, 0, 0.001F);
    routing.scale = 2.5F;
  }
  const vector *norms[3];
  for (int i = 0; i < 3; i++) norms[i] = random_vector(self->made, width, 1, 0.5F);
  rig_start(self);
  size_t count = (size_t)ROWS * width;
  add_norm_op add_norm = {
      .rows = ROWS,
      .width = width,
      .hidden = rig_random_sums(self, count, 1),
      .branches = {{rig_random_sums(self, count, 2), 1, NULL, .norm = norms[0]}},
      .branch_scale = 1,
      .scalar = 1,
      .outputs = {{norms[1], rig_output(self, count)}, {norms[2], rig_output(self, count)}},
  };
  float *scores = rig_output(self, ROWS * experts);
  route_op routes = {ROWS, &routing, scores, rig_output(self, ROWS * TOP_K),
                     rig_output(self, ROWS * TOP_K)};
  backend *device = self->device;
  any_op ops[] = {
      op_add_norm(add_norm),
      op_linear((linear_op){ROWS, router, add_norm.outputs[1].values, .output = scores}),
      op_route(routes)};
  assert_ok(device->reserve(device, ops, COUNT_OF(ops)));
  device->run(device, ops, COUNT_OF(ops), NO_GRAPH);
  rig_show(self, add_norm.hidden, SUMS, count, FP32);
  rig_show(self, add_norm.outputs[0].values, OPERANDS, count, (tolerance){1e-5F, BF16_ROUNDING});
  rig_show(self, routes.weights, SUMS, ROWS * TOP_K, (tolerance){0, 0.015F});
  for (int i = 0; i < ROWS; i++) {
    rig_show(self, routes.experts + i * TOP_K, INTEGERS, 1, (tolerance){0});
  }
}

TEST(an_add_norm_and_its_routes_agree_when_done_at_once) {
  // The width, the experts, and whether they are chosen by sigmoid.
  const int shapes[][3] = {{2816, 128}, {2880, 32},  {2048, 128}, {4096, 8},  {72, 5},
                           {2048, 250}, {1536, 160}, {2304, 256}, {520, 200}, {2048, 24, true}};
  for (size_t i = 0; i < COUNT_OF(shapes); i++) {
    assert_twins_agree(add_norm_route, shapes[i], "add-norm and route");
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(add_norms_agree_at_each_width),
      cmocka_unit_test(norms_over_all_heads_agree_whole_and_in_halves),
      cmocka_unit_test(routes_agree_with_ties_and_a_nan),
      cmocka_unit_test(an_add_norm_and_its_routes_agree_when_done_at_once),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
