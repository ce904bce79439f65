// The GPU's side of model/sampling/group.h: a group of threads is a block of kGroupThreads.
#pragma once

#include <string.h>

#include "cuda/plan/planner.cuh"
#include "cuda/threshold.cuh"
#include "model/sampling/group.h"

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

// Reduces values of 8 bytes. `combine` ignores their order, so every thread gets the same result.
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

COOPERATIVE float group_sum_after(float own) {
  return block_sum_after(own);
}

// Shared memory has no native 64-bit atomic add, so this adds 32 bits and carries.
COOPERATIVE void group_add(uint64_t *shared, uint32_t amount) {
  auto halves = reinterpret_cast<uint32_t *>(shared);
  if (atomicAdd(&halves[0], amount) > ~amount) atomicAdd(&halves[1], 1);
}
