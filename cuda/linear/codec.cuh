// A codec is one lane's share of one unit: it loads it, and widens it to BF16, rounding each weight
// at most once. Every product and the embedding are written once, over codecs.
//
//     load(weights, cursor, ahead)    starts the loads of a unit at or after the cursor
//     widen(weights, half, pairs)     a row's 16 weights, times 2^-kDeficit
//     chunk(t, i)                     which 8 of the unit's columns are the lane's i-th
//     piece(weights, lane, i)         where in a tile the lane's two loads start
//     multiply(weights, sums, input)  optional: a quicker way for up to 8 inputs
#pragma once

#include <type_traits>

#include "cuda/linear/scales.cuh"

__device__ inline uint32_t lane_index() {
  return threadIdx.x % kWarp;
}

// A lane's place in one tile of a bank. It moves by constants, so loads need little arithmetic.
template <class Codec>
struct Cursor {
  static constexpr uint32_t kUnitChunks = kUnitColumns / 8;
  const uint8_t *pieces[2];
  uint32_t chunk;  // the lane's first column / 8
  GroupIndex first;

  Cursor() = default;
  __device__ Cursor(const Packed &weights, uint32_t tile, uint32_t unit)
      : chunk(kUnitChunks * unit + Codec::chunk(lane_index() % 4, 0)),
        first{tile * weights.groups * kHalfRows + lane_index() / 4,
              tile * weights.super_groups() * kHalfRows + lane_index() / 4} {
    const uint8_t *codes = weights.planes[PLANE_CODES] + tile * weights.tile_bytes();
#pragma unroll
    for (int i = 0; i < 2; i++) {
      pieces[i] = codes + (unit * Codec::kUnitBytes + Codec::piece(weights, lane_index(), i));
    }
  }

  __device__ void advance(int units) {
    pieces[0] += units * Codec::kUnitBytes;
    pieces[1] += units * Codec::kUnitBytes;
    chunk += units * kUnitChunks;
  }

  __device__ const uint8_t *piece(int which, int ahead) const {
    return pieces[which] + ahead * Codec::kUnitBytes;
  }

  // Asks `count` units of packed codes into L2, 64 bytes for each lane. Dense rows gain nothing.
  __device__ void prefetch_units(int ahead, int count) const {
    if constexpr (requires { Codec::kBits; }) {
      uint32_t lane = lane_index();
      const uint8_t *from = piece(0, ahead) + (64 - 4 * first_piece_words(Codec::kBits)) * lane;
      if (64 * lane < count * Codec::kUnitBytes) prefetch_near(from);
    }
  }

  // Of the lane's first or second 8 columns.
  __device__ GroupIndex group(const Packed &weights, int ahead, int which = 0) const {
    uint32_t at = chunk + ahead * kUnitChunks;
    return {
        first.group + __umulhi(at + Codec::chunk(0, which), weights.group_reciprocal) * kHalfRows,
        first.super_group + at / (SUPER_GROUP / 8) * kHalfRows};
  }
};

struct DenseCodec {
  static constexpr int kDeficit = 0;
  static constexpr int kUnitBytes = kUnitColumns * sizeof(bf16);
  uint32_t words[2][8];

  __device__ static int chunk(int t, int i) {
    return t + 4 * i;
  }

  __device__ static uint32_t piece(const Packed &weights, uint32_t lane, int half) {
    return (lane / 4 + half * kHalfRows) * weights.units * kUnitBytes + 16 * chunk(lane % 4, 0);
  }

  __device__ void load(const Packed &, const Cursor<DenseCodec> &at, int ahead) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      load_once<4>(words[i % 2] + i / 2 * 4, at.piece(i % 2, ahead) + 16 * chunk(0, i / 2));
    }
  }

  __device__ void widen(const Packed &, int half, uint32_t (&pairs)[8]) const {
    memcpy(pairs, words[half], sizeof pairs);
  }
};

template <class Code, class Scales>
struct ScaledCodec {
  static constexpr int kDeficit = 0;
  static constexpr int kBits = Code::kCodeBits;
  static constexpr int kUnitBytes = kTileRows * kUnitColumns * kBits / 8;
  Code codes;
  Scales scales;

  __device__ static int chunk(int t, int i) {
    return 2 * t + i;
  }

  __device__ static uint32_t piece(const Packed &, uint32_t lane, int which) {
    return 4 * word_in_unit(kBits, lane, which * first_piece_words(kBits));
  }

  template <class Codec>
  __device__ void load(const Packed &weights, const Cursor<Codec> &at, int ahead) {
    codes.load(at.piece(0, ahead), at.piece(1, ahead));
    scales.load(weights, at.group(weights, ahead));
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

// A scale as its nearest BF16 and the remainder, which multiplies two weights at a time. The
// remainder's product is too small for its own rounding to matter.
struct SplitScale {
  uint32_t most;
  uint32_t remainder;

  __device__ explicit SplitScale(float scale)
      : most(pack_pair(scale, scale)),
        remainder(pack_pair(scale - first_of(most), scale - first_of(most))) {}

  __device__ uint32_t times(uint32_t pair) const {
    return pair_fma(pair, most, pair_product(pair, remainder));
  }
};

// Float codes with wider scales.
template <class Code, class Scales>
struct FloatCodec : ScaledCodec<Code, Scales> {
  __device__ void widen(const Packed &weights, int half, uint32_t (&pairs)[8]) const {
    SplitScale scale(this->scales.scale(weights, half));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      pairs[i] = scale.times(pair_product(this->codes.pair(half, i), kPowerOfTwo<Code::kDeficit>));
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
  if (std::is_same_v<Codec, DenseCodec>) return 1;
  return load_entry<float>(weights, PLANE_ROW_SCALES, row_in_bank) * (1 << Codec::kDeficit);
}
