// A codec dequantizes one lane's share of a stage (packed.cuh has the layout and its terms). Every
// product and the embedding are written once, over codecs. A codec's weights are the true ones
// times 2^-kDeficit, which saves instructions, and the rows' scales make up for that.
//
//     Codec(weights, stage)      opens a stage
//     load(unit)                 reads one of its units
//     widen(half, i)             a pair of that unit's weights as BF16, rounded at most once
//     multiply(sums, input)      optional: a quicker way for up to 8 inputs, which rounds no weight
#pragma once

#include <type_traits>

#include "cuda/linear/packed.cuh"

// For each step of a unit, the tensor cores' operand of weights, or that of 8 inputs.
using UnitWeights = uint32_t[kUnitSteps][4];
using UnitInputs = uint32_t[kUnitSteps][2];

constexpr int kStageInputBytes = kStageColumns * sizeof(bf16);

// chunk_at(c) is where chunk c, of the unit's 8, of input lane % 8 lies in shared memory.
template <class ChunkAt>
__device__ inline void load_unit_inputs(UnitInputs &to, ChunkAt chunk_at) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    uint32_t words[4];
    load_matrices<false>(words, chunk_at(4 * i + lane_index() / 8));
    memcpy(to[2 * i], words, sizeof words);
  }
}

// BF16 weights. A stage here is two units in shared memory, each 16 swizzled rows: the tile's even
// rows, then its odd ones.
struct DenseCodec {
  static constexpr int kDeficit = 0;
  static constexpr bool kIntegers = false;
  static constexpr bool kLiftsFew = false;
  static constexpr int kUnits = 2;
  static constexpr int kRowBytes = kUnitColumns * sizeof(bf16);
  static constexpr int kUnitBytes = kTileRows * kRowBytes;
  const uint8_t *row;
  UnitWeights words;

  // Where TMA puts the chunk that belongs at `chunk`.
  template <class Byte>
  __device__ static Byte *swizzle(Byte *chunk) {
    uint32_t at = shared_address(chunk);
    return chunk + int((at ^ (at >> 3 & 0x70)) - at);
  }

  __device__ static bool takes(int unit, int units) {
    return unit == 0 || unit < units;
  }

  __device__ DenseCodec(const Packed &, const uint8_t *stage)
      : row(stage + lane_index() % 16 * kRowBytes + lane_index() / 16 * 16) {}

  __device__ void load(uint32_t unit) {
#pragma unroll
    for (int step = 0; step < kUnitSteps; step++) {
      load_matrices<false>(words[step], swizzle(row + 32 * step) + unit * kUnitBytes);
    }
  }

  __device__ uint32_t widen(int half, int index) const {
    return words[index / 2][index % 2 * 2 + half];
  }
};

template <class Codec>
constexpr bool kIsDense = std::is_same_v<Codec, DenseCodec>;

template <class Codec>
__device__ inline void widen_unit(const Codec &codec, UnitWeights &to) {
#pragma unroll
  for (int i = 0; i < 4 * kUnitSteps; i++) to[i / 4][i % 4] = codec.widen(i % 2, i / 2);
}

__device__ inline void multiply_unit(float (&sums)[4], const UnitWeights &weights,
                                     const UnitInputs &input) {
#pragma unroll
  for (int step = 0; step < kUnitSteps; step++) {
    mma(sums, weights[step], input[step][0], input[step][1]);
  }
}

template <class Codec>
__device__ inline void multiply_few(float (&sums)[4], const Codec &codec, const UnitInputs &input) {
  if constexpr (requires { &Codec::multiply; }) {
    codec.multiply(sums, input);
  } else {
    UnitWeights widened;
    widen_unit(codec, widened);
    multiply_unit(sums, widened, input);
  }
}
