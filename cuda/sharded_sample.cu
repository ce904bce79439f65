// Sampling across ranks (model/sampling/sharded_rounds.h), with a block as each row's group of
// threads.
#include "cuda/plan/planner.cuh"
#include "model/sampling/sharded_rounds.h"

constexpr int kGroupThreads = kWarp * kWarp;

COOPERATIVE int group_index() {
  return threadIdx.x;
}

COOPERATIVE int group_size() {
  return kGroupThreads;
}

COOPERATIVE void group_sync() {
  __syncthreads();
}

// Of values of 8 bytes. `combine` ignores their order, so every thread gets the same.
template <class Value, class Combine>
COOPERATIVE Value group_reduce(Value own, Combine combine) {
  __shared__ Value partials[kWarp];
  auto over_warp = [&](Value value) {
    for (int step = 1; step < kWarp; step *= 2) {
      unsigned long long bits;
      Value other;
      memcpy(&bits, &value, sizeof bits);
      bits = __shfl_xor_sync(kAllLanes, bits, step);
      memcpy(&other, &bits, sizeof other);
      value = combine(value, other);
    }
    return value;
  };
  own = over_warp(own);
  __syncthreads();  // The last reduction's partials have been read.
  if (lane_index() == 0) partials[threadIdx.x / kWarp] = own;
  __syncthreads();
  return over_warp(partials[lane_index()]);
}

COOPERATIVE candidate group_best(candidate own) {
  return group_reduce(own, [](candidate a, candidate b) { return better(a, b); });
}

COOPERATIVE uint64_t group_sum(uint64_t own) {
  return group_reduce(own, [](uint64_t a, uint64_t b) { return a + b; });
}

// Shared memory adds only 32 bits at once without a loop.
COOPERATIVE void group_add(uint64_t *shared, uint32_t amount) {
  auto halves = reinterpret_cast<uint32_t *>(shared);
  if (atomicAdd(&halves[0], amount) > ~amount) atomicAdd(&halves[1], 1);
}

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
