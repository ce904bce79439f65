// The stream kernel's product for a list of a dense matrix's rows, with the same order of
// summation.
//
// Dense rows lie whole, so any 16 of them make a tile. A block has as many warps as the stream
// kernel's teams for that matrix, and takes tile after tile.
#pragma once

#include "cuda/linear/stream.cuh"

static __global__ __launch_bounds__(kStreamWarpLimit *kWarp) void listed_kernel(
    const __grid_constant__ ProductArguments in) {
  __shared__ float4 partials[kStreamWarpLimit][kWarp];
  const Packed &weights = in.weights;
  int lane = lane_index();
  int warp = threadIdx.x / kWarp;
  let_next_kernel_start();
  await_inputs();
  const uint4 *input = InputTile(in, 8).input_row(lane / 4) + DenseCodec::chunk(lane % 4, 0);
  int count = *in.list.count;
  for (int first = blockIdx.x * kTileRows; first < count; first += gridDim.x * kTileRows) {
    int rows[2];
    Cursor<DenseCodec> cursor(weights, 0, 0);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int place = lane / 4 + half * kHalfRows;
      rows[half] = in.list.rows[min(first + place, count - 1)];
      cursor.pieces[half] += ptrdiff_t{rows[half] - place} * weights.units * DenseCodec::kUnitBytes;
    }
    float sums[4] = {};
#pragma unroll 6
    for (int unit = run_start(in, warp); unit < run_start(in, warp + 1); unit++) {
      DenseCodec codec;
      codec.load(weights, cursor, unit);
      uint32_t widened[4][4];
      widen_unit(codec, weights, widened);
      multiply_unit(sums, widened, {input[8 * unit], input[8 * unit + DenseCodec::chunk(0, 1)]});
    }
    partials[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    float4 total = sum_over_warps(&partials[0][lane], in.warps, kWarp);
    __syncthreads();
    float values[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      size_t output = 2 * (lane % 4) + i % 2;
      if (warp > 0 || output >= in.input_count) continue;
      static_cast<float *>(in.output)[output * in.output_width + rows[i / 2]] =
          values[i] + (weights.bias ? weights.bias[rows[i / 2]] : 0);
    }
  }
}
