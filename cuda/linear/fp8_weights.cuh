// Packed weights as the FP8 tensor cores' operand.
//
// A lane gives them four E4M3 of each of its rows for each 16 columns. Columns may be multiplied in
// any order, so a lane gives its codes as they lie, and the inputs are quantized into that order.
// Each kind of weights has:
//
//     column_at(k)                    the column, of 32, that the tensor cores take k-th
//     load(codec, unit, units, to)    the operands of two units of the `units` that are left
//     kFactor                         what its sums still lack, beside scales
#pragma once

#include "cuda/linear/packed_codecs.cuh"

constexpr int kFp8StepColumns = 32;
constexpr int kFp8SlotUnits = 2;  // whose inputs fill a row of a slot of the ring
constexpr int kFp8SlotColumns = kFp8SlotUnits * kUnitColumns;

// Four numbers as the nearest finite E4M3, the first in the lowest byte.
__device__ inline uint32_t e4m3_quad(const float *values) {
  uint32_t quad = 0;
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(quad)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#endif
  return quad;
}

struct E4m3Order {
  __device__ static constexpr int column_at(int k) {
    return k / 16 * 16 + k % 16 / 4 * 2 + k % 2 * 8 + k % 4 / 2;
  }
};

// The codes are the operand. A scale serves at least both units.
template <class CodecKind>
struct E4m3Weights {
  using Codec = CodecKind;
  static constexpr int kTableBytes = 0;
  static constexpr float kFactor = 1;

  __device__ explicit E4m3Weights(uint8_t *) {}

  // What lies past the last unit could be NaN.
  __device__ void load(Codec &codec, int unit, int units, UnitWeights &to) const {
#pragma unroll
    for (int own = 0; own < kFp8SlotUnits; own++) {
      codec.load_codes(unit + own);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        uint32_t word = codec.codes.words[i % 2 * 4 + i / 2];
        to[2 * own + i / 4][i % 4] = own == 0 || unit + own < units ? word : 0;
      }
    }
  }

  // Of a lane's two rows. An exact codec's scales make up for its codes' deficit.
  __device__ static float2 scales(Codec &codec, int unit) {
    constexpr bool kExact = std::is_same_v<typename Codec::Scales, E8m0Scales>;
    constexpr float kUnit = exact_power(kExact ? -Float8<4>::kDeficit : 0);
    codec.scales.load(codec.weights, codec.stage, unit);
    return {codec.scales.scale(0, 0) * kUnit, codec.scales.scale(0, 1) * kUnit};
  }
};

// Each code times its scale is looked up, relative to the greatest scale of its row. That is exact
// for scales down to 2^-14 of the greatest.
struct Mxfp4Weights {
  using Codec = ExactCodec<E2m1, E8m0Scales>;
  static constexpr int kTableBytes = 256 * sizeof(uint2);
  static constexpr int kLift = 6;  // which brings the greatest weight to 384
  static constexpr float kFactor = exact_power(-kLift);
  uint2 *tables;  // for each stored scale, the eight magnitudes

  __device__ explicit Mxfp4Weights(uint8_t *shared) : tables(reinterpret_cast<uint2 *>(shared)) {}

  // A block of at least 256 threads calls it, before a barrier.
  __device__ void fill_tables() const {
    if (threadIdx.x >= 256) return;
    float values[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    for (float &value : values) {
      value = ldexpf(value, int(threadIdx.x) - 127 - E8m0Scales::kSurplus + kLift);
    }
    tables[threadIdx.x] = {e4m3_quad(values), e4m3_quad(values + 4)};
  }

  // The pair whose magnitude is a word's j-th lowest.
  __device__ static constexpr int pair_at(int j) {
    int pair = 0;
    while (e2m1_place(pair).magnitude != 3 * j) pair++;
    return pair;
  }

  __device__ static constexpr int column_at(int k) {
    return 8 * pair_at(k % 4) + k % 16 / 4 * 2 + k / 16;
  }

  // Times this, the four signs at the top of 16 bits reach the tops of their magnitudes' bytes.
  __device__ static constexpr uint32_t sign_spreader() {
    uint32_t shifts = 0;
    for (int j = 0; j < 4; j++) shifts |= 1U << (8 * j + 7 - (e2m1_place(pair_at(j)).sign - 12));
    return shifts;
  }

  // Past the last unit the scales are 0.
  __device__ void load(Codec &codec, int unit, int, UnitWeights &to) const {
    constexpr uint32_t kSpreader = sign_spreader();
#pragma unroll
    for (int own = 0; own < kFp8SlotUnits; own++) {
      codec.load(unit + own);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int step = i / 2, half = i % 2;
        uint2 table = tables[__byte_perm(codec.scales.words[0], 0, 0x4440 + i)];
        uint32_t word = codec.codes.words[2 * half + step];
        uint32_t sixes = select_bits(0x00ff00ff, word, word << 2);
        uint32_t nibbles = select_bits(0x0f0f0f0f, sixes, sixes << 1) & 0x77777777;
#pragma unroll
        for (int second = 0; second < 2; second++) {
          uint32_t signs = (second ? word : word << 16) >> 28;
          to[2 * own + step][2 * second + half] =
              pick_bytes(table.x, table.y, nibbles >> 16 * second) |
              (signs * kSpreader & 0x80808080U);
        }
      }
    }
  }
};
