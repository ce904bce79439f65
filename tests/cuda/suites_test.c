// The suites that every backend must pass: sampling, and a whole model under a runner.
#include "tests/backend/suites.h"

#include "cuda/cuda.h"
#include "tests/cuda/twins.h"
#include "tests/support/check.h"

TEST(needs_a_gpu) {
  skip();
}

int main(void) {
  const struct CMUnitTest skipped[] = {cmocka_unit_test(needs_a_gpu)};
  if (cuda_device_count() == 0) return cmocka_run_group_tests(skipped, NULL, NULL);
  return run_sampling_suite(gpu_backend) + run_head_suite(gpu_backend) +
         run_host_suite(gpu_backend) + run_runner_suite(gpu_backend, false) +
         run_draft_suite(gpu_backend, false);
}
