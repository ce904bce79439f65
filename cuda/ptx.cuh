// Named wrappers for the instructions that CUDA C++ does not reach, and warp-wide sums.
#pragma once

#include <cuda_bf16.h>
#include <stdint.h>

using bf16 = __nv_bfloat16;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0U;

// Programmatic dependent launch: the trigger and the wait of plan/schedule.cuh. A kernel may start
// while earlier ones still run, and fetch weights and what its operation lists as read early. It
// must call `await_inputs` before it touches anything else. Some block of it always must, since
// that is how later kernels wait for earlier ones.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline uint32_t lane_index() {
  return threadIdx.x % kWarp;
}

// The shuffle tells the compiler that all lanes get the same, so it can use uniform registers.
__device__ inline uint32_t warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
}

// Makes the compiler compute a value here, rather than on the critical path after `await_inputs`.
template <class Value>
__device__ void materialize(Value &value) {
  if constexpr (sizeof value == sizeof(uint64_t)) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

// Loads four floats, or leaves them as they are, without a branch.
__device__ inline void load_if(bool wanted, float *to, const float *from) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%5];}"
               : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
               : "r"(uint32_t{wanted}), "l"(from)
               : "memory");
}

// The same number, of which the compiler knows nothing.
__device__ inline int opaque(int value) {
  materialize(value);
  return value;
}

// One aligned load.
template <int kWords>
__device__ inline void load_words(void *to, const void *from) {
  struct alignas(4 * kWords) Whole {
    uint32_t words[kWords];
  };
  Whole whole = *static_cast<const Whole *>(from);
  memcpy(to, whole.words, sizeof whole);
}

// Stores that take no branch, so that the arithmetic of many overlaps.
__device__ inline void store_if(bool wanted, bf16 *to, float value) {
  asm volatile(
      "{.reg .pred p; .reg .b16 v; setp.ne.u32 p, %0, 0; cvt.rn.bf16.f32 v, %2;"
      "@p st.global.b16 [%1], v;}" ::"r"(uint32_t{wanted}),
      "l"(to), "f"(value));
}

__device__ inline void store_if(bool wanted, float *to, float first, float second) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(
                   uint32_t{wanted}),
               "l"(to), "f"(first), "f"(second));
}

__device__ inline void store_if(bool wanted, bf16 *to, float first, float second) {
  asm volatile(
      "{.reg .pred p; .reg .b32 v; setp.ne.u32 p, %0, 0; cvt.rn.bf16x2.f32 v, %3, %2;"
      "@p st.global.b32 [%1], v;}" ::"r"(uint32_t{wanted}),
      "l"(to), "f"(first), "f"(second));
}

// Two signed bytes of a word, as 16 bits each.
__device__ inline uint32_t extend_signs(uint32_t word, int first, int second) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(result)
      : "r"(word), "r"(0x8080 + first * 0x11 + second * 0x1100));
  return result;
}

__device__ inline uint32_t shared_address(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory. The shuffle keeps its address in a register, where Hopper's
// code would otherwise work it out again and again from a slow special one.
__device__ inline uint8_t *dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t all_shared[];
  uint32_t address = __shfl_sync(kAllLanes, shared_address(all_shared) + lane_index(), 0);
  return static_cast<uint8_t *>(__cvta_shared_to_generic(address));
}

// Copies 16 bytes to shared memory in the background, or writes zeros and reads nothing.
__device__ inline void copy_async(void *to_shared, const void *from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to_shared)),
               "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

__device__ inline void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kStillOpen>
__device__ inline void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillOpen) : "memory");
}

// Four 8x8 BF16 matrices from shared memory, as `mma` fragments. Lane i names row i % 8 of
// matrix i / 8.
template <bool kTransposed>
__device__ inline void load_matrices(uint32_t (&to)[4], const void *row_shared) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row_shared))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row_shared))
                 : "memory");
  }
}

// sums[16x8] += a[16x16] b[16x8] on the tensor cores, from pairs of BF16. With g = lane / 4 and
// t = lane % 4, a lane holds
//     a:    (row g, pair t)   (row g + 8, pair t)   (row g, pair t + 4)   (row g + 8, pair t + 4)
//     b:    (pair t, column g)   (pair t + 4, column g)
//     sums: (row g, 2t)   (row g, 2t + 1)   (row g + 8, 2t)   (row g + 8, 2t + 1)
__device__ inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for a[16x8] b[8x8] of floats, of which only 10 bits of mantissa count. A lane holds one
// where it would hold a pair.
__device__ inline void mma_tf32(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Pairs of BF16 travel as words, the first in the low half.
__device__ inline uint32_t pack_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline float first_of(uint32_t pair) {
  return __uint_as_float(pair << 16);
}

__device__ inline float second_of(uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000U);
}

__device__ inline float one_of(uint32_t pair, int which) {
  return which ? second_of(pair) : first_of(pair);
}

// a * b + c on pairs, rounded once. Subnormals are kept.
__device__ inline uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ inline uint32_t pair_product(uint32_t a, uint32_t b) {
  return pair_fma(a, b, 0x80008000U);
}

// The first or the second of a pair, in both halves. A multiply that reads it needs no extra
// instruction for this.
__device__ inline uint32_t twice(uint32_t pair, int which) {
  uint32_t result;
  if (which) {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(result) : "r"(pair));
  } else {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(result) : "r"(pair));
  }
  return result;
}

// 1 if a > b, or else 0.
__device__ inline float exceeds(float a, float b) {
  float result;
  asm("set.gt.f32.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Sums and maxima over the lanes that differ in the bits from kLow up to, not including, kHigh.
template <int kLow = 1, int kHigh = kWarp>
__device__ inline float lane_sum(float value) {
#pragma unroll
  for (int bit = kLow; bit < kHigh; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

template <int kLow = 1, int kHigh = kWarp>
__device__ inline float lane_max(float value) {
#pragma unroll
  for (int bit = kLow; bit < kHigh; bit *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// The inclusive prefix sum over a warp.
__device__ inline int lanes_through(int value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    int earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += earlier;
  }
  return value;
}

// The sum over a block, in a fixed order. Calls that share `partials` need a barrier between them.
__device__ inline float block_sum(float value, float (&partials)[kWarp]) {
  int lane = threadIdx.x % kWarp;
  value = lane_sum(value);
  if (lane == 0) partials[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lane_sum(lane < blockDim.x / kWarp ? partials[lane] : 0.0F);
}

// An integer that sorts as the float does, with -0 equal to 0, and its inverse.
__device__ inline uint32_t sort_key(float value) {
  uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0F));
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

__device__ inline float from_sort_key(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffffU : ~key);
}
