// Writes a packed matrix out row by row, for cuBLASLt. A warp takes a stage of a tile.
#pragma once

#include "cuda/linear/codec.cuh"

constexpr int kUnpackWarps = 8;

struct UnpackArguments {
  Packed weights;
  uint8_t *rows;  // all of its tiles'
  uint32_t row_bytes;
};

// word(codec, half, i) is a lane's i-th word of kWords in a unit's row, of which the four lanes'
// lie side by side. Neighbours trade words, so that each store fills whole sectors.
template <class Codec, int kWords, class Word>
__device__ inline void unpack_stage(const UnpackArguments &in, Word word) {
  const Packed &weights = in.weights;
  let_next_kernel_start();
  await_inputs();
  int stage = blockIdx.y * kUnpackWarps + warp_index();
  if (stage >= weights.stages()) return;
  uint32_t odd = lane_index() % 2, row = blockIdx.x * kTileRows + lane_index() / 4 * 2;
  Codec codec(weights, weights.stage_of(row, stage * kStageColumns));
#pragma unroll
  for (int unit = 0; unit < kStageUnits; unit++) {
    int place = stage * kStageUnits + unit;
    if (place >= weights.units) break;
    codec.load(unit);
#pragma unroll
    for (int i = 0; i < 2 * kWords; i += 2) {
      int half = i / kWords;
      uint32_t first = word(codec, half, i % kWords), second = word(codec, half, i % kWords + 1);
      uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
      uint8_t *to = in.rows + size_t{row + half} * in.row_bytes +
                    16 * (place * kWords + i % kWords + odd) + lane_index() % 4 / 2 * 8;
      *reinterpret_cast<uint2 *>(to) = odd ? uint2{traded, second} : uint2{first, traded};
    }
  }
}

// As BF16, with the rows' scales.
template <class Codec>
__global__ __launch_bounds__(kUnpackWarps *kWarp) void unpack_kernel(
    const __grid_constant__ UnpackArguments in) {
  float2 factors = __ldg(reinterpret_cast<const float2 *>(in.weights.row_scales) +
                         blockIdx.x * kRowPairs + lane_index() / 4);
  unpack_stage<Codec, 2 * kUnitSteps>(in, [&](const Codec &codec, int half, int i) {
    uint32_t pair = codec.widen(half, i);
    float factor = half ? factors.y : factors.x;
    return pack_pair(first_of(pair) * factor, second_of(pair) * factor);
  });
}
