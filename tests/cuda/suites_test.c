// The suites that every backend must pass: sampling, and a whole model under a runner. Also the
// cache of graphs, which only a GPU has.
#include "tests/backend/suites.h"

#include "cuda/cuda.h"
#include "tests/backend/run_op.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

TEST(needs_a_gpu) {
  skip();
}

// A few steps recur all the time, and many more than have room for a graph recur in bursts.
TEST(steps_stay_right_as_their_graphs_are_evicted) {
  enum { STEPS = 200, FREQUENT = 4, BURST = 6 };
  backend *device = gpu_backend();
  uint8_t bytes[STEPS], *memory;
  assert_ok(device->allocate(device, STEPS, (void **)&memory));
  for (int round = 0; round < 3; round++) {
    device->fill(device, memory, 255, STEPS);
    for (int i = 0; i < STEPS * BURST; i++) {
      int steps[] = {i / BURST, i % FREQUENT};
      for (int *own = steps; own < steps + COUNT_OF(steps); own++) {
        any_op op = op_fill((fill_op){.to = memory + *own, .byte = *own, .size_bytes = 1});
        device->run(device, &op, 1, 1 + *own);
      }
    }
    copy_out(device, bytes, memory, STEPS);
    for (int i = 0; i < STEPS; i++) assert_int_equal(bytes[i], i);
  }
  device->destroy(device);
}

int main(void) {
  const struct CMUnitTest skipped[] = {cmocka_unit_test(needs_a_gpu)};
  if (cuda_device_count() == 0) return cmocka_run_group_tests(skipped, NULL, NULL);
  const struct CMUnitTest graphs[] = {
      cmocka_unit_test(steps_stay_right_as_their_graphs_are_evicted)};
  return cmocka_run_group_tests(graphs, NULL, NULL) + run_sampling_suite(gpu_backend) +
         run_head_suite(gpu_backend) + run_host_suite(gpu_backend) +
         run_runner_suite(gpu_backend, false) + run_draft_suite(gpu_backend, false);
}
