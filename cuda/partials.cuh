// How the blocks of a kernel pass partial results to each other, with no barrier among them.
//
// A partial result is 16 bytes, and needs no flag. Every word of an empty place holds a NaN pattern
// that arithmetic never gives. The place's one reader polls until that is gone, and then empties
// the place again. So passing a result costs one trip to L2 and back.
#pragma once

#include "cuda/ptx.cuh"

constexpr int kEmptyByte = 0xff;
constexpr uint32_t kEmptyWord = 0x01010101U * kEmptyByte;
constexpr int kPollLimit = 1 << 26;  // about half a minute

__device__ inline void publish(uint4 *place, uint4 partial) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(partial.x),
               "r"(partial.y), "r"(partial.z), "r"(partial.w)
               : "memory");
}

// A predicate, unlike a branch, lets a run of these go out together.
__device__ inline void peek(uint4 &partial, const uint4 *place, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(partial.x), "+r"(partial.y), "+r"(partial.z), "+r"(partial.w)
      : "l"(place), "r"(uint32_t{wanted})
      : "memory");
}

// A whole warp awaits each lane's first `count` places, `stride` apart, and empties them. The other
// `partials` stay as they are.
template <int kCount>
__device__ inline void take_partials(uint4 (&partials)[kCount], uint4 *places, int stride,
                                     int count) {
  for (int poll = 0;; poll++) {
#pragma unroll
    for (int i = 0; i < kCount; i++) peek(partials[i], places + i * stride, i < count);
    uint32_t largest = 0;
#pragma unroll
    for (uint4 own : partials) largest = max(max(max(largest, own.x), own.y), max(own.z, own.w));
    if (__all_sync(kAllLanes, largest != kEmptyWord)) break;
    if (poll == kPollLimit) __trap();
  }
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    if (i < count) publish(places + i * stride, {kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord});
  }
}

// For results with several readers there are counters, with release and acquire. A thread that has
// awaited a count sees all that the counting threads wrote before, and what others wrote before a
// barrier with those.
__device__ inline void count_up(uint32_t *counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline void await_count(const uint32_t *counter, uint32_t wanted) {
  for (uint32_t poll = 0, count;; poll++) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (count >= wanted) return;
    if (poll == kPollLimit) __trap();
  }
}
