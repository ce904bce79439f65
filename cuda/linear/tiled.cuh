// The product for many inputs, where multiplying is the cost.
//
// A block takes 128 rows and up to 64 inputs, over all columns. The inputs pass through a ring in
// shared memory, a unit at a time. Each warp widens its own two tiles in registers, once for
// all 64.
#pragma once

#include "cuda/linear/plan.cuh"
#include "cuda/linear/product.cuh"

constexpr int kTiledThreads = kTiledRows / (kTileMultiple * kTileRows) * kWarp;

template <class Codec>
__global__ __launch_bounds__(kTiledThreads) void tiled_kernel(
    const __grid_constant__ ProductArguments in) {
  constexpr int kStages = 4;
  constexpr int kGroups = kTiledInputs / 8;
  constexpr int kCopies = kTiledInputs * 8 / kTiledThreads;
  __shared__ uint4 ring[kStages][kTiledInputs][8];
  // Eight lanes read four chunks of each of two inputs. This puts them in unlike banks.
  auto chunk_at = [&](int unit, int input, int chunk) {
    return &ring[unit % kStages][input][chunk ^ input % 2 * 5];
  };
  const Packed &weights = in.weights;
  int lane = threadIdx.x % kWarp;
  await_inputs();
  let_next_kernel_start();
  InputTile inputs(in, kTiledInputs);
  if (inputs.count == 0) return;

  const uint4 *input_rows[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; i++) {
    input_rows[i] = inputs.input_row((threadIdx.x + i * kTiledThreads) / 8);
  }
  auto fetch_inputs = [&](int unit) {
    int chunk = 8 * unit + threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < kCopies; i++) {
      copy_async(chunk_at(unit, (threadIdx.x + i * kTiledThreads) / 8, chunk % 8),
                 input_rows[i] + chunk, unit < weights.units);
    }
    close_copy_group();
  };
  for (int unit = 0; unit < kStages - 1; unit++) fetch_inputs(unit);

  // A warp past the last row only helps with the copies.
  int first_tile = (blockIdx.x * kTiledThreads + threadIdx.x) / kWarp * kTileMultiple;
  bool has_rows = first_tile < weights.tiles;
  Cursor<Codec> cursors[kTileMultiple];
  Codec units[kTileMultiple];
#pragma unroll
  for (int t = 0; t < kTileMultiple; t++) {
    cursors[t] = {weights, uint32_t(inputs.expert * weights.tiles + first_tile + t), 0};
    if (has_rows) units[t].load(weights, cursors[t], 0);
  }

  float sums[kGroups][kTileMultiple][4] = {};
  for (int unit = 0; unit < weights.units; unit++) {
    await_copy_groups<kStages - 2>();
    __syncthreads();
    fetch_inputs(unit + kStages - 1);
    if (!has_rows) continue;
    uint32_t widened[kTileMultiple][4][4];
#pragma unroll
    for (int t = 0; t < kTileMultiple; t++) {
      widen_unit(units[t], weights, widened[t]);
      cursors[t].advance(1);
      if (unit + 1 < weights.units) units[t].load(weights, cursors[t], 0);
    }
#pragma unroll
    for (int g = 0; g < kGroups; g++) {
      if (g % 2 == 0 && g > 0 && 8 * g >= inputs.count) break;
      uint4 columns[2] = {*chunk_at(unit, 8 * g + lane / 4, Codec::chunk(lane % 4, 0)),
                          *chunk_at(unit, 8 * g + lane / 4, Codec::chunk(lane % 4, 1))};
#pragma unroll
      for (int t = 0; t < kTileMultiple; t++) multiply_unit(sums[g][t], widened[t], columns);
    }
  }
  await_copy_groups<0>();
  if (!has_rows) return;

  TileWriter<Codec> writers[kTileMultiple];
#pragma unroll
  for (int t = 0; t < kTileMultiple; t++) writers[t] = {weights, inputs.expert, first_tile + t};
  int rows[2 * kGroups];
#pragma unroll
  for (int i = 0; i < 2 * kGroups; i++)
    rows[i] = inputs.output_row(i / 2 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll
  for (int i = 0; i < 2 * kGroups; i++) {
#pragma unroll
    for (int t = 0; t < kTileMultiple; t++) {
      writers[t].write(in, rows[i], sums[i / 2][t][i % 2], sums[i / 2][t][2 + i % 2]);
    }
  }
}
