// Sampling across ranks (model/sampling/sharded_rounds.h). A block takes a row.
#include "cuda/group.cuh"
#include "cuda/plan/planner.cuh"
#include "model/sampling/sharded_rounds.h"

static __global__ __launch_bounds__(kGroupThreads) void sharded_sample_kernel(
    const __grid_constant__ sharded_sample_op op) {
  __shared__ group_memory memory;
  let_next_kernel_start();
  await_inputs();
  sample_sharded_row(&op, blockIdx.x, &memory);
}

void plan_sharded_sample(Planner &planner, const sharded_sample_op &op) {
  planner.launch(sharded_sample_kernel, {dim3(op.sample.rows), kGroupThreads}, op);
}
