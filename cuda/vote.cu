// Sampling across ranks (model/vote.h), with a block as each row's crew.
#include "cuda/gpu.cuh"
#include "model/vote.h"

constexpr int kCrew = kWarp * kWarp;

CREW int crew_index() {
  return threadIdx.x;
}

CREW int crew_size() {
  return kCrew;
}

CREW void crew_sync() {
  __syncthreads();
}

// Of values of 8 bytes. `combine` ignores their order, so every thread gets the same.
template <class Value, class Combine>
CREW Value crew_reduce(Value own, Combine combine) {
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

CREW nominee crew_best(nominee own) {
  return crew_reduce(own, [](nominee a, nominee b) { return better(a, b); });
}

CREW uint64_t crew_sum(uint64_t own) {
  return crew_reduce(own, [](uint64_t a, uint64_t b) { return a + b; });
}

// Shared memory adds only 32 bits at once without a loop.
CREW void crew_add(uint64_t *shared, uint32_t amount) {
  auto halves = reinterpret_cast<uint32_t *>(shared);
  if (atomicAdd(&halves[0], amount) > ~amount) atomicAdd(&halves[1], 1);
}

static __global__ __launch_bounds__(kCrew) void vote_kernel(const __grid_constant__ vote_op op) {
  __shared__ crew_memory memory;
  let_next_kernel_start();
  await_inputs();
  vote_row(&op, blockIdx.x, &memory);
}

void run_vote(Gpu &gpu, const vote_op &op) {
  gpu.launch(vote_kernel, {dim3(op.sample.rows), kCrew}, op);
}
