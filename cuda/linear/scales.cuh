// Scales and offsets: what a lane loads for its two rows of one group, and their values.
#pragma once

#include <cuda_fp16.h>

#include "cuda/linear/codes.cuh"

// Indices of a lane's entries in the planes.
struct GroupIndex {
  uint32_t group;
  uint32_t super_group;
};

template <class Entry>
__device__ inline Entry load_entry(const Packed &weights, plane which, uint32_t index) {
  return __ldg(reinterpret_cast<const Entry *>(weights.planes[which]) + index);
}

__device__ inline float half_of(uint32_t pair, int half) {
  __half2 both;
  memcpy(static_cast<void *>(&both), &pair, sizeof both);
  return half ? __high2float(both) : __low2float(both);
}

// F16 or BF16. Where there are instructions to spare, kType is NUMBER_NONE: the kernel then finds
// the type as it runs, and takes weights without scales too, which saves compiling it three times.
template <bool kHasOffsets, number_type kType = NUMBER_NONE>
struct ShortScales {
  static constexpr bool kOffsets = kHasOffsets;
  uint32_t scales, offsets;

  __device__ void load(const Packed &weights, GroupIndex at) {
    bool present = kType != NUMBER_NONE || weights.scheme.scale != NUMBER_NONE;
    scales = present ? load_entry<uint32_t>(weights, PLANE_SCALES, at.group) : kPowerOfTwo<0>;
    if (kOffsets) offsets = load_entry<uint32_t>(weights, PLANE_OFFSETS, at.group);
  }
  __device__ static float widen(const Packed &weights, uint32_t pair, int half) {
    if ((kType != NUMBER_NONE ? kType : weights.scheme.scale) == NUMBER_F16)
      return half_of(pair, half);
    return half ? second_of(pair) : first_of(pair);
  }
  __device__ float scale(const Packed &weights, int half) const {
    return widen(weights, scales, half);
  }
  __device__ float offset(const Packed &weights, int half) const {
    return widen(weights, offsets, half);
  }
};

template <bool kHasOffsets>
struct FloatScales {
  static constexpr bool kOffsets = kHasOffsets;
  float2 scales, offsets;

  __device__ void load(const Packed &weights, GroupIndex at) {
    scales = load_entry<float2>(weights, PLANE_SCALES, at.group);
    if (kOffsets) offsets = load_entry<float2>(weights, PLANE_OFFSETS, at.group);
  }
  __device__ float scale(const Packed &, int half) const {
    return half ? scales.y : scales.x;
  }
  __device__ float offset(const Packed &, int half) const {
    return half ? offsets.y : offsets.x;
  }
};

template <bool kHasOffsets>
struct TwoLevelScales {
  static constexpr bool kOffsets = kHasOffsets;
  uint32_t scales, offsets;
  uint2 factors;

  __device__ void load(const Packed &weights, GroupIndex at) {
    scales = load_entry<uint16_t>(weights, PLANE_SCALES, at.group);
    if (kOffsets) offsets = load_entry<uint16_t>(weights, PLANE_OFFSETS, at.group);
    factors = load_entry<uint2>(weights, PLANE_SUPER_SCALES, at.super_group);
  }
  __device__ float scale(const Packed &, int half) const {
    return int8_t(scales >> 8 * half) * half_of(half ? factors.y : factors.x, 0);
  }
  __device__ float offset(const Packed &, int half) const {
    return int8_t(offsets >> 8 * half) * half_of(half ? factors.y : factors.x, 1);
  }
};

// Scales of one byte are exact in BF16. `pair` is both halves', times 2^kSurplus.
struct ByteScales {
  uint32_t scales;

  __device__ void load(const Packed &weights, GroupIndex at) {
    scales = load_entry<uint16_t>(weights, PLANE_SCALES, at.group);
  }
};

// The surplus is the most that the greatest scale allows. It makes up most of E2M1's deficit, which
// saves a product for each pair of weights.
struct E4m3Scales : ByteScales {
  static constexpr int kSurplus = 119;

  __device__ uint32_t pair() const {
    uint32_t exact = pair_product(float8_pair<4>(scales, 0), kPowerOfTwo<Float8<4>::kDeficit>);
    return pair_product(exact, kPowerOfTwo<kSurplus>);
  }
};

struct E8m0Scales : ByteScales {
  static constexpr int kSurplus = 0;

  // The byte 0 stands for 2^-127, a subnormal.
  __device__ uint32_t pair() const {
    return __vmaxu2(__byte_perm(scales, 0, 0x4140) << 7, 0x00400040U);
  }
};
