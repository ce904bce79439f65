// A block finds exactly the best `wanted` of a list of scores, by radix selection. Of equal scores
// the one at the lower position is the better.
#pragma once

#include "cuda/latent/arguments.cuh"

constexpr int kTopKThreads = 1024;

// The index of a thread's first item, where each takes kCount of a list, kWarp apart.
template <int kCount>
__device__ int own_start() {
  return threadIdx.x / kWarp * kCount * kWarp + lane_index();
}

// The `sort_key`s of a thread's scores, which lie in Items. The list ends `left` after `first`, and
// counts as -INFINITY from there on. Predicates, unlike branches, let all loads go out together.
template <int kCount, class Item>
__device__ void load_keys(uint32_t (&keys)[kCount], const Item *first, int left) {
  float scores[kCount];
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    scores[i] = -INFINITY;
    asm volatile("{.reg .pred p; setp.gt.s32 p, %2, %3; @p ld.global.cg.f32 %0, [%1];}"
                 : "+f"(scores[i])
                 : "l"(first + i * kWarp), "r"(left), "r"(i * kWarp)
                 : "memory");
  }
#pragma unroll
  for (int i = 0; i < kCount; i++) keys[i] = sort_key(scores[i]);
}

constexpr int kThreadKeys = 16;
using ThreadKeys = uint32_t[kThreadKeys];

// A list's keys in the block's registers, as load(keys, start) gives them. A list that is too long
// for that is loaded again in each pass.
template <class Load>
struct HeldKeys {
  static constexpr int kHeld = kThreadKeys * kTopKThreads;
  int count;
  Load load;
  ThreadKeys keys;

  __device__ HeldKeys(int count, Load load) : count(count), load(load) {
    load_first();
  }

  __device__ void load_first() {
    load(keys, own_start<kThreadKeys>());
  }

  // Holds each part of the list in turn, and calls `visit` with the index of this thread's first.
  template <class Visit>
  __device__ void pass(Visit visit) {
#pragma unroll 1
    for (int first = 0; first < count; first += kHeld) {
      int start = opaque(first + own_start<kThreadKeys>());
      if (count > kHeld) load(keys, start);
      visit(start);
    }
  }
};

// The worst token that is kept.
struct LastKept {
  uint32_t key;
  uint32_t position = UINT32_MAX;

  __device__ bool admits(uint32_t other_key, uint32_t other_position) const {
    return (uint64_t{other_key} << 32 | ~other_position) >= (uint64_t{key} << 32 | ~position);
  }
};

struct TopK {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static_assert(kBins == 2 * kTopKThreads);

  // The keys that share the leading digits found so far. `key` is the least such key, `wanted` how
  // many of them are kept, and `is_clean` whether that is all of them.
  struct Cut {
    uint32_t key;
    int wanted;
    bool is_clean;
  };

  int bins[kBins + 1];  // from the highest digit down, and then one for keys out of the range
  int warp_sums[kWarp];
  Cut found;

  __device__ void init() {
    bins[2 * threadIdx.x] = bins[2 * threadIdx.x + 1] = 0;
    __syncthreads();
  }

  // The sum of a warp's `own` over the warps before this one, and over all.
  __device__ int2 sum_warps(int own) {
    if (lane_index() == 0) warp_sums[threadIdx.x / kWarp] = own;
    __syncthreads();
    int sum = warp_sums[lane_index()];
    return {__reduce_add_sync(kAllLanes, lane_index() < threadIdx.x / kWarp ? sum : 0),
            __reduce_add_sync(kAllLanes, sum)};
  }

  // Fixes the digit that the bins have counted, and empties them.
  __device__ Cut narrow(uint32_t highest, int shift, int wanted) {
    int bin = 2 * threadIdx.x, high = bins[bin], low = bins[bin + 1];
    bins[bin] = bins[bin + 1] = 0;
    int in_warp = __reduce_add_sync(kAllLanes, high + low);
    int left = wanted - sum_warps(in_warp).x;
    if (left > 0 && left <= in_warp) {
      left -= lanes_through(high + low) - high - low;
      if (left > 0 && left <= high + low) {
        bool is_low = left > high;
        if (is_low) left -= high;
        found = {highest + 1 - (uint32_t(bin + is_low + 1) << shift), left,
                 left == (is_low ? low : high)};
      }
    }
    __syncthreads();
    return found;
  }

  // It stops at the first digit that makes a clean cut.
  template <class Keys>
  __device__ Cut find_cut(Keys &held, int wanted) {
    uint32_t highest = UINT32_MAX;
#pragma unroll 1
    for (int shift = 32 - kDigitBits;; shift = max(0, shift - kDigitBits)) {
      held.pass([&](int start) {
        if (start >= held.count) return;
#pragma unroll
        for (uint32_t key : held.keys) atomicAdd(&bins[min((highest - key) >> shift, kBins)], 1);
      });
      __syncthreads();
      Cut cut = narrow(highest, shift, wanted);
      if (cut.is_clean || shift == 0) return cut;
      highest = cut.key + (1U << shift) - 1, wanted = cut.wanted;
    }
  }

  // The list must have more than `wanted` tokens. Their positions are read only to break a tie,
  // which any padding must lose.
  template <class Keys, class PositionOf>
  __device__ LastKept find_last(Keys &held, int wanted, PositionOf position_of) {
    Cut cut = find_cut(held, wanted);
    if (cut.is_clean) return {cut.key};
    HeldKeys tied(held.count, [&](ThreadKeys &keys, int start) {
      held.load(keys, start);
#pragma unroll
      for (int i = 0; i < kThreadKeys; i++) {
        keys[i] = keys[i] == cut.key ? ~uint32_t(position_of(start + i * kWarp)) : 0;
      }
    });
    Cut tie = find_cut(tied, cut.wanted);
    held.load_first();  // So the two lists need no registers at the same time.
    return {cut.key, ~tie.key};
  }

  // Calls emit(i, place) for each of a thread's kCount items that passes, where `place` counts
  // those before it in the list. Returns how many pass.
  template <int kCount, class Passes, class Emit>
  __device__ int keep(Passes passes, Emit emit) {
    uint32_t passed = 0;  // in lane i, the lanes whose item i does
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      uint32_t lanes = __ballot_sync(kAllLanes, passes(i));
      if (lane_index() == i) passed = lanes;
    }
    auto [before, total] = sum_warps(__reduce_add_sync(kAllLanes, __popc(passed)));
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      uint32_t lanes = __shfl_sync(kAllLanes, passed, i), own = 1U << lane_index();
      if (lanes & own) emit(i, before + __popc(lanes & (own - 1)));
      before += __popc(lanes);
    }
    return total;
  }
};
