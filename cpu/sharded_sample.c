// Sampling across ranks (model/sampling/sharded_rounds.h), with one thread for each row.
#include "model/sampling/sharded_rounds.h"

#include "cpu/operations.h"

static void run_row(const void *op, int row) {
  group_memory memory;
  sample_sharded_row(op, row, &memory);
}

void cpu_sharded_sample(backend *device, const sharded_sample_op *op) {
  team_run(cpu_of(device)->team, op->sample.rows, run_row, op);
}
