// Which experts the GPU keeps, where the host holds them all.
#include "cuda/cuda.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

enum { LAYERS = 2, EXPERTS = 8, WIDTH = 64 };

// Of one expert's three dense matrices.
static const size_t EXPERT_BYTES = sizeof(uint16_t) * 3 * WIDTH * WIDTH;

static layer_description layer_of_experts(random_weights *made) {
  encoding bf16 = SAMPLE_ENCODINGS[LIKE_BF16];
  matrix_recipe scores = {1, WIDTH, {{EXPERTS, bf16}}, .biased = false};
  matrix_recipe gate_up = {EXPERTS, WIDTH, {{WIDTH, bf16}, {WIDTH, bf16}}, .gate = {GATE_SILU}};
  matrix_recipe down = {EXPERTS, WIDTH, {{WIDTH, bf16}}, .biased = false};
  return (layer_description){
      .experts = {.gate_up = random_matrix(made, &gate_up), .down = random_matrix(made, &down)},
      .router = {.scores = random_matrix(made, &scores), .top_k = 1},
  };
}

// Routes a token to one expert, and returns how many crossed the bus for it.
static size_t fetches(rig *self, int layer, int expert) {
  backend *device = self->device;
  size_t before = cuda_fetched_bytes(device);
  float scores[EXPERTS] = {0};
  scores[expert] = 1;
  device->route(device, &(route_op){1, &self->model.layers[layer].router,
                                    rig_bytes(self, scores, sizeof scores), rig_output(self, 1),
                                    rig_output(self, 1)});
  device->record_event(device, 0);
  assert_ok(device->wait(device, 0));
  return (cuda_fetched_bytes(device) - before) / EXPERT_BYTES;
}

TEST(the_most_used_experts_outlast_newer_ones) {
  if (cuda_device_count() == 0) skip();
  rig self = {.device = gpu_backend(), .made = random_weights_create(1)};
  layer_description layers[LAYERS] = {layer_of_experts(self.made), layer_of_experts(self.made)};
  self.model = (model_description){.layer_count = LAYERS, .layers = layers};
  random_weights_list(self.made, &self.model);
  assert_ok(self.device->place_offloaded(self.device, &self.model, EXPERTS * EXPERT_BYTES));
  assert_ok(self.device->reserve(self.device, &(backend_limits){1, 1, &self.model}));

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
