#include "tests/backend/suites.h"

#include "cpu/cpu.h"

static cpu_level level;

// Each backend has another number of threads than the one before, whose bits it must match.
static backend *create_in_turn(void) {
  static int created;
  return cpu_backend_create_with(level, 1 + created++ % 3);
}

int main(void) {
  int failures = run_sampling_suite(cpu_backend_create) + run_head_suite(cpu_backend_create) +
                 run_host_suite(cpu_backend_create);
  for (level = CPU_BASELINE; level <= cpu_best_level(); level++) {
    failures += run_runner_suite(create_in_turn, true) + run_draft_suite(create_in_turn, true);
  }
  return failures;
}
