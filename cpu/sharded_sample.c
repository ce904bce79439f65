// Sampling across ranks (model/sampling/sharded_rounds.h), with one thread as each row's group of
// threads.
#include "model/sampling/sharded_rounds.h"

#include "cpu/operations.h"

COOPERATIVE int group_index(void) {
  return 0;
}

COOPERATIVE int group_size(void) {
  return 1;
}

COOPERATIVE void group_sync(void) {}

COOPERATIVE candidate group_best(candidate own) {
  return own;
}

COOPERATIVE uint64_t group_sum(uint64_t own) {
  return own;
}

COOPERATIVE void group_add(uint64_t *shared, uint32_t amount) {
  *shared += amount;
}

static void run_row(const void *op, int row) {
  group_memory memory;
  sample_sharded_row(op, row, &memory);
}

void cpu_sharded_sample(backend *device, const sharded_sample_op *op) {
  team_run(cpu_of(device)->team, op->sample.rows, run_row, op);
}
