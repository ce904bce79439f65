// Named wrappers for the instructions that CUDA C++ does not reach, and warp-wide sums.
#pragma once

#include <cuda_bf16.h>
#include <stdint.h>

using bf16 = __nv_bfloat16;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0U;

// Dependent launch. A kernel may start while earlier ones still run, and fetch whatever they do
// not write: weights and the batch's arrays. It must call `await_inputs` before it touches anything
// else, and some block of it always must, since that is how later kernels wait for earlier ones.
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

// Starts a multiple of 16 bytes on their way to L2. The copy engine does it, so the bytes in
// flight cost no registers.
__device__ inline void prefetch(const void *from, uint32_t size_bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(size_bytes));
#endif
}

// The same for the few bytes at one lane's own address.
__device__ inline void prefetch_near(const void *from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Loads of data that is read once, past L1. They are volatile so that they stay where they are
// written: ahead of `await_inputs`, and several rounds ahead of their use.
template <int kWords>
__device__ inline void load_once(uint32_t *to, const void *from) {
  static_assert(kWords == 1 || kWords == 2 || kWords == 4);
  if constexpr (kWords == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
  } else if constexpr (kWords == 2) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "l"(from));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  }
}

__device__ inline uint32_t shared_address(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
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

// a * b + c on pairs, rounded once. Subnormals are kept.
__device__ inline uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ inline uint32_t pair_product(uint32_t a, uint32_t b) {
  return pair_fma(a, b, 0x80008000U);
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

// The sum over a block, in a fixed order. Calls with no barrier between need unlike `partials`.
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
