// The embedding (embed_op): a block takes a token, and its warps widen the units of the tile that
// holds its row.
#pragma once

#include "cuda/linear/codec.cuh"

constexpr int kLookupThreads = 512;

struct LookupArguments {
  Packed weights;
  const batch_token *tokens;
  const int32_t *last_sampled;
  float scale;
  float *hidden;
  int first_token;
  bool adds;
};

template <class Codec>
__global__ __launch_bounds__(kLookupThreads) void lookup_kernel(
    const __grid_constant__ LookupArguments in) {
  const Packed &weights = in.weights;
  let_next_kernel_start();
  await_inputs();
  const batch_token &token = in.tokens[blockIdx.x];
  int id = token.id == LAST_SAMPLED ? in.last_sampled[token.slot] : token.id;
  id -= in.first_token;
  float *to = in.hidden + size_t(blockIdx.x) * weights.columns;
  if (id < 0 || id >= weights.rows) {
    if (in.adds) return;
    for (int column = threadIdx.x; column < weights.columns; column += kLookupThreads)
      to[column] = 0;
    return;
  }
  if (lane_index() / 4 != id % kHalfRows) return;
  float factor = row_factor<Codec>(weights, id);
  for (int unit = threadIdx.x / kWarp; unit < weights.units; unit += kLookupThreads / kWarp) {
    Codec codec;
    codec.load(weights, Cursor<Codec>(weights, id / kTileRows, unit), 0);
    uint32_t pairs[8];
    if (id % kTileRows < kHalfRows) {
      codec.widen(weights, 0, pairs);
    } else {
      codec.widen(weights, 1, pairs);
    }
#pragma unroll
    for (int i = 0; i < kLaneColumns; i++) {
      int column = kUnitColumns * unit + 8 * Codec::chunk(lane_index() % 4, i / 8) + i % 8;
      if (column >= weights.columns) continue;
      float weight = i % 2 ? second_of(pairs[i / 2]) : first_of(pairs[i / 2]);
      float &sum = to[weights.order ? weights.order[column] : column];
      sum = weight * factor * in.scale + (in.adds ? sum : 0);
    }
  }
}
