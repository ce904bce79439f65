// Which experts the GPU keeps, where the host holds them all.
#include "cuda/cuda.h"
#include "tests/backend/run_op.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

enum { LAYERS = 2, EXPERTS = 8, WIDTH = 64 };

// Of one expert's three dense matrices.
static const size_t EXPERT_BYTES = sizeof(uint16_t) * 3 * WIDTH * WIDTH;

static const routing_spec ROUTERS[LAYERS] = {{EXPERTS, .top_k = 1}, {EXPERTS, .top_k = 1}};

static expert_banks layer_of_experts(random_weights *made, int layer) {
  encoding bf16 = SAMPLE_ENCODINGS[LIKE_BF16];
  matrix_recipe gate_up = {EXPERTS, WIDTH, {{WIDTH, bf16}, {WIDTH, bf16}}, .gate = {GATE_SILU}};
  matrix_recipe down = {EXPERTS, WIDTH, {{WIDTH, bf16}}, .biased = false};
  return (expert_banks){&ROUTERS[layer],
                        {random_matrix(made, &gate_up), random_matrix(made, &down)}};
}

// Routes a token to one expert, and returns how many crossed the bus for it.
static size_t fetches(rig *self, int layer, int expert) {
  backend *device = self->device;
  size_t before = cuda_fetched_bytes(device);
  float scores[EXPERTS] = {0};
  scores[expert] = 1;
  run_op(device, op_route((route_op){1, &ROUTERS[layer], rig_bytes(self, scores, sizeof scores),
                                     rig_output(self, 1), rig_output(self, 1)}));
  assert_ok(backend_finish(device));
  return (cuda_fetched_bytes(device) - before) / EXPERT_BYTES;
}

TEST(the_most_used_experts_outlast_newer_ones) {
  if (cuda_device_count() == 0) skip();
  rig self = {.device = gpu_backend(), .made = random_weights_create(1)};
  expert_banks layers[LAYERS] = {layer_of_experts(self.made, 0), layer_of_experts(self.made, 1)};
  assert_ok(self.device->place_offloaded(self.device, layers, LAYERS, EXPERTS * EXPERT_BYTES));

  for (int i = 0; i < 6; i++) assert_int_equal(fetches(&self, 0, i % 2), i < 2);
  for (int i = 0; i < EXPERTS; i++) assert_int_equal(fetches(&self, 1, i), 1);
  assert_int_equal(fetches(&self, 0, 0) + fetches(&self, 0, 1), 0);
  assert_int_equal(fetches(&self, 1, 0), 1);
  self.device->destroy(self.device);
  random_weights_destroy(self.made);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(the_most_used_experts_outlast_newer_ones)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
