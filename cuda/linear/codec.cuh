// A codec is one lane's share of one unit: it loads it, and widens it to BF16, rounding each weight
// at most once. Every product and the embedding are written once, over codecs.
//
//     load(weights, cursor, unit)     starts the loads
//     widen(weights, half, pairs)     a row's 16 weights, times 2^-kDeficit
//     chunk(t, i)                     which 8 of the unit's columns are the lane's i-th
#pragma once

#include <type_traits>

#include "cuda/linear/scales.cuh"

// A lane's place in one tile of a bank.
struct TileCursor {
  const uint8_t *codes;
  GroupIndex first;

  TileCursor() = default;
  __device__ TileCursor(const Packed &weights, uint32_t tile)
      : codes(weights.planes[PLANE_CODES] + tile * weights.tile_bytes()),
        first{tile * weights.groups * kHalfRows + lane() / 4,
              tile * weights.super_groups() * kHalfRows + lane() / 4} {}

  __device__ static uint32_t lane() {
    return threadIdx.x % kWarp;
  }

  __device__ GroupIndex group_at(const Packed &weights, uint32_t unit) const {
    uint32_t group = __umulhi(2 * (4 * unit + lane() % 4), weights.group_reciprocal);
    return {first.group + min(group, weights.groups - 1) * kHalfRows,
            first.super_group + unit / (SUPER_GROUP / kUnitColumns) * kHalfRows};
  }
};

struct DenseCodec {
  static constexpr int kDeficit = 0;
  uint32_t words[2][8];

  __device__ static int chunk(int t, int i) {
    return t + 4 * i;
  }

  __device__ void load(const Packed &weights, const TileCursor &at, int unit) {
    uint32_t row_chunks = 8 * weights.units;
    auto from = reinterpret_cast<const uint4 *>(at.codes) + at.lane() / 4 * row_chunks + 8 * unit;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      load_once<4>(words[i % 2] + i / 2 * 4,
                   from + i % 2 * kHalfRows * row_chunks + chunk(at.lane() % 4, i / 2));
    }
  }

  __device__ void widen(const Packed &, int half, uint32_t (&pairs)[8]) const {
    memcpy(pairs, words[half], sizeof pairs);
  }
};

template <class Code, class Scales>
struct ScaledCodec {
  static constexpr int kDeficit = 0;
  Code codes;
  Scales scales;

  __device__ static int chunk(int t, int i) {
    return 2 * t + i;
  }

  __device__ void load(const Packed &weights, const TileCursor &at, int unit) {
    codes.load(at.codes + unit * Code::kCodeBits * kWarp * 4, at.lane());
    scales.load(weights, at.group_at(weights, unit));
  }
};

// Float codes with one-byte scales. Each product is exact.
template <class Code, class Scales>
struct ExactCodec : ScaledCodec<Code, Scales> {
  static constexpr int kDeficit = Scales::kSurplus ? Code::kDeficit - Scales::kSurplus : 0;

  __device__ void widen(const Packed &, int half, uint32_t (&pairs)[8]) const {
    uint32_t scale = __byte_perm(this->scales.pair(), 0, half ? 0x3232 : 0x1010);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      uint32_t pair = this->codes.pair(half, i);
      if (!Scales::kSurplus) pair = pair_product(pair, kPowerOfTwo<Code::kDeficit>);
      pairs[i] = pair_product(pair, scale);
    }
  }
};

// Float codes with wider scales. A scale is split into its nearest BF16 and the remainder, and the
// remainder's product is too small for its own rounding to matter.
template <class Code, class Scales>
struct FloatCodec : ScaledCodec<Code, Scales> {
  __device__ void widen(const Packed &weights, int half, uint32_t (&pairs)[8]) const {
    float scale = this->scales.scale(weights, half);
    uint32_t most = pack_pair(scale, scale);
    uint32_t remainder = pack_pair(scale - first_of(most), scale - first_of(most));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      uint32_t pair = pair_product(this->codes.pair(half, i), kPowerOfTwo<Code::kDeficit>);
      pairs[i] = pair_fma(pair, most, pair_product(pair, remainder));
    }
  }
};

// Integer codes, widened in FP32. A byte put into the mantissa of a power of two is that power plus
// the byte, with no conversion.
template <class Code, class Scales>
struct IntegerCodec : ScaledCodec<Code, Scales> {
  uint32_t zeros;

  __device__ void load(const Packed &weights, const TileCursor &at, int unit) {
    ScaledCodec<Code, Scales>::load(weights, at, unit);
    zeros = load_entry<uint16_t>(weights, PLANE_ZEROS, at.group_at(weights, unit).group,
                                 weights.scheme.zero * 0x101);
  }

  // 32768 + the byte, or 128 + a byte below 128.
  __device__ static float biased(uint32_t bytes, int which) {
    return __uint_as_float(Code::kCodeBits == 8
                               ? __byte_perm(bytes, 0x47000000, 0x7404 | which << 4)
                               : __byte_perm(bytes, 0x43000000, 0x7044 | which << 8));
  }

  __device__ void widen(const Packed &weights, int half, uint32_t (&pairs)[8]) const {
    float scale = this->scales.scale(weights, half);
    float offset = this->scales.offset(weights, half);
    float zero = biased(zeros, half);
    // The smaller bias can go into the offset, at no loss that a BF16 would show.
    if (Code::kCodeBits < 8) offset = fmaf(-zero, scale, offset);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      float first = biased(this->codes.quad(half, i / 2), i % 2 * 2);
      float second = biased(this->codes.quad(half, i / 2), i % 2 * 2 + 1);
      if (Code::kCodeBits == 8) first -= zero, second -= zero;
      pairs[i] = pack_pair(fmaf(first, scale, offset), fmaf(second, scale, offset));
    }
  }
};

// A unit as the `mma` operands of its four steps of 16 columns.
template <class Codec>
__device__ inline void widen_unit(const Codec &unit, const Packed &weights, uint32_t (&to)[4][4]) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    uint32_t pairs[8];
    unit.widen(weights, half, pairs);
#pragma unroll
    for (int i = 0; i < 8; i++) to[i / 2][i % 2 * 2 + half] = pairs[i];
  }
}

// What a row's widened weights must be multiplied by.
template <class Codec>
__device__ inline float row_factor(const Packed &weights, uint32_t row_in_bank) {
  return load_entry<float>(weights, PLANE_ROW_SCALES, row_in_bank, 1) * (1 << Codec::kDeficit);
}
