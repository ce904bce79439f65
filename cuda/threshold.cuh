// Radix selection, by a whole block of 256 threads or more.
#pragma once

#include "cuda/ptx.cuh"

// The sum over the lanes from this one on.
template <class Number>
__device__ Number lane_sum_from(Number own) {
  for (int step = 1; step < kWarp; step *= 2) {
    Number later = __shfl_down_sync(kAllLanes, own, step);
    if (lane_index() + step < kWarp) own += later;
  }
  return own;
}

// The sum over the block's later threads. It subtracts nothing, so an infinity spoils none of them.
template <class Number>
__device__ Number block_sum_after(Number own) {
  __shared__ Number partials[kWarp];
  int lane = lane_index(), warp = threadIdx.x / kWarp;
  own = lane_sum_from(own);
  __syncthreads();  // The last call's partials have been read.
  if (lane == 0) partials[warp] = own;
  __syncthreads();
  Number warps = lane_sum_from(lane > warp && lane < blockDim.x / kWarp ? partials[lane] : 0);
  Number lanes = __shfl_down_sync(kAllLanes, own, 1);
  return __shfl_sync(kAllLanes, warps, 0) + (lane + 1 < kWarp ? lanes : 0);
}

// Finds the highest threshold such that the values at or above it weigh at least `wanted` together,
// a byte of its sort key at a time. It returns `floor` if all values that reach `floor` weigh less.
// for_each(floor, add) must call add(value, weight) for each of those. Weights are integers, so the
// result does not depend on their order.
template <class ForEach>
__device__ float find_threshold(float floor, uint32_t wanted, ForEach for_each) {
  constexpr int kDigits = 256;
  constexpr int kLaneDigits = kDigits / kWarp;
  __shared__ uint32_t weights[kDigits];
  int lane = lane_index();
  uint32_t prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncthreads();
    if (threadIdx.x < kDigits) weights[threadIdx.x] = 0;
    __syncthreads();
    for_each(floor, [&](float value, uint32_t weight) {
      uint32_t digit = (sort_key(value) - prefix) >> shift;
      if (digit < kDigits) atomicAdd(&weights[digit], weight);
    });
    __syncthreads();

    // Each warp runs down the digits for itself. `reached` is the weight of a digit and all above.
    uint32_t own = 0;
    for (int i = 0; i < kLaneDigits; i++) own += weights[lane * kLaneDigits + i];
    uint32_t reached = lane_sum_from(own);
    unsigned enough = __ballot_sync(kAllLanes, reached >= wanted);
    if (!enough) return floor;
    int last_lane = 31 - __clz(enough);
    uint32_t above = __shfl_sync(kAllLanes, reached - own, last_lane);
    int digit = (last_lane + 1) * kLaneDigits - 1;
    while (above + weights[digit] < wanted) above += weights[digit--];
    wanted -= above;
    prefix += uint32_t(digit) << shift;
    floor = from_sort_key(max(sort_key(floor), prefix));
  }
  return floor;
}
