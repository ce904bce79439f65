// A block finds exactly the best `wanted` of a list of scores, by radix selection. Of equal scores
// the one at the lower position is the better.
#pragma once

#include "cuda/latent/arguments.cuh"

constexpr int kTopKThreads = 1024;

struct TopK {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kHeld = 16 << 10;  // Later scores are read again in each pass.
  static_assert(kBins == 2 * kTopKThreads && kTopKLimit <= kBins);

  // The least key that passes, how many are wanted of those that equal it, and whether that is all.
  struct Cut {
    uint32_t key;
    int wanted;
    bool is_clean;
  };

  uint32_t held[kHeld];
  union {
    int bins[kBins];
    int kept[kBins];  // the indices that `keep` leaves
  };
  int warp_sums[kWarp];
  Cut found;

  // The sum of `own` over the warps before this one, and over all.
  __device__ int2 sum_warps(int own) {
    if (lane_index() == kWarp - 1) warp_sums[threadIdx.x / kWarp] = own;
    __syncthreads();
    int sum = warp_sums[lane_index()];
    return {__reduce_add_sync(kAllLanes, lane_index() < threadIdx.x / kWarp ? sum : 0),
            __reduce_add_sync(kAllLanes, sum)};
  }

  // `wanted` is from 1 to `count`. It stops at the first digit that makes a clean cut.
  template <class KeyOf>
  __device__ Cut find_cut(int count, int wanted, KeyOf key_of) {
    Cut cut = {0, wanted, false};
    int high_bin = kBins - 1 - 2 * threadIdx.x;
    uint32_t known = 0;
    for (int shift = 32 - kDigitBits; !cut.is_clean && ~known; shift = max(0, shift - kDigitBits)) {
      bins[high_bin] = bins[high_bin - 1] = 0;
      __syncthreads();
#pragma unroll 4
      for (int i = threadIdx.x; i < count; i += kTopKThreads) {
        uint32_t key = key_of(i);
        if ((key & known) == cut.key) atomicAdd(&bins[(key >> shift) % kBins], 1);
      }
      __syncthreads();
      int high = bins[high_bin], low = bins[high_bin - 1], through = high + low;
      for (int step = 1; step < kWarp; step *= 2) {
        int earlier = __shfl_up_sync(kAllLanes, through, step);
        if (lane_index() >= step) through += earlier;
      }
      int left = cut.wanted - (sum_warps(through).x + through - high - low);
      if (left > 0 && left <= high + low) {
        bool is_low = left > high;
        if (is_low) left -= high;
        found = {cut.key | uint32_t(high_bin - is_low) << shift, left,
                 left == (is_low ? low : high)};
      }
      __syncthreads();
      cut = found;
      known = ~0U << shift;
    }
    return cut;
  }

  // Leaves in `kept`, in order, those of the `count` indices from `first` on that pass, and returns
  // their number. At most kBins may pass.
  template <class Passes>
  __device__ int keep(int first, int count, Passes passes) {
    int share = ROUND_UP(DIVIDE_UP(count, kTopKThreads / kWarp), kWarp);
    int begin = first + warp_index() * share, end = min(begin + share, first + count), own = 0;
#pragma unroll 4
    for (int i = begin + lane_index(); i < end; i += kWarp) own += passes(i);
    auto [before, total] = sum_warps(__reduce_add_sync(kAllLanes, own));
    for (int i = begin; i < end; i += kWarp) {
      bool passed = i + lane_index() < end && passes(i + lane_index());
      unsigned lanes = __ballot_sync(kAllLanes, passed);
      if (passed) kept[before + __popc(lanes & ((1U << lane_index()) - 1))] = i + lane_index();
      before += __popc(lanes);
    }
    __syncthreads();
    return total;
  }

  // As `keep`, for those of `own` that are among the best of all `count`. read_key(i) is a score's
  // `sort_key`. Positions must differ, and are read only to break a tie.
  template <class ReadKey, class PositionOf>
  __device__ int keep_best(int count, int wanted, index_range own, ReadKey read_key,
                           PositionOf position_of) {
    constexpr int kLoads = kHeld / kTopKThreads;
    uint32_t first_keys[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; i++) {
      int index = i * kTopKThreads + threadIdx.x;
      first_keys[i] = index < count ? read_key(index) : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; i++) held[i * kTopKThreads + threadIdx.x] = first_keys[i];
    auto key_of = [&](int i) { return i < kHeld ? held[i] : read_key(i); };
    Cut cut = find_cut(count, wanted, key_of), tie = {};
    auto tie_key_of = [&](int i) { return key_of(i) == cut.key ? ~uint32_t(position_of(i)) : 0; };
    if (!cut.is_clean) tie = find_cut(count, cut.wanted, tie_key_of);
    return keep(own.first, own.count, [&](int i) {
      uint32_t key = key_of(i);
      return key > cut.key || (key == cut.key && (cut.is_clean || tie_key_of(i) >= tie.key));
    });
  }
};
