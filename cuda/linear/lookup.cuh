// The embedding (embed_op): a block takes a token, and its warps widen the units of the tile that
// holds its row.
#pragma once

#include "cuda/linear/codec.cuh"

constexpr int kLookupThreads = 512;

struct LookupArguments {
  Packed weights;
  const int32_t *ids;
  int id_stride;  // in words
  float scale;
  float *hidden;
  int first_token;
  bool adds;
};

template <class Codec>
__global__ __launch_bounds__(kLookupThreads) void lookup_kernel(
    const __grid_constant__ LookupArguments in) {
  const Packed &weights = in.weights;
  await_inputs();
  let_next_kernel_start();  // Late, so that all later kernels find the batch's rows prepared.
  int id = in.ids[blockIdx.x * in.id_stride] - in.first_token;
  float *to = in.hidden + size_t(blockIdx.x) * weights.columns;
  if (id < 0 || id >= weights.rows) {
    if (in.adds) return;
    for (int column = threadIdx.x; column < weights.columns; column += kLookupThreads)
      to[column] = 0;
    return;
  }
  auto put = [&](int column, float weight) {
    if (column >= weights.columns) return;
    float &sum = to[weights.order ? weights.order[column] : column];
    sum = weight * in.scale + (in.adds ? sum : 0);
  };
  if constexpr (kIsDense<Codec>) {
    auto row =
        reinterpret_cast<const bf16 *>(weights.bytes) + size_t(id) * weights.padded_columns();
#pragma unroll 4
    for (int column = threadIdx.x; column < weights.columns; column += kLookupThreads) {
      put(column, __ldg(row + column));
    }
  } else if (lane_index() / 4 == id % kTileRows / 2) {
    float factor = weights.row_scales[id];
    for (int unit = threadIdx.x / kWarp; unit < weights.units; unit += kLookupThreads / kWarp) {
      Codec codec(weights, weights.stage_of(id, unit * kUnitColumns));
      codec.load(unit % kStageUnits);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        uint32_t pair = id % 2 ? codec.widen(1, i) : codec.widen(0, i);
        int column = unit * kUnitColumns + 8 * i + lane_index() % 4 * 2;
        put(column, first_of(pair) * factor);
        put(column + 1, second_of(pair) * factor);
      }
    }
  }
}
