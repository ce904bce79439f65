// The product for few inputs, where reading the weights is all the cost.
//
// A block takes kTiles tiles and up to 8 * kGroups inputs. Its warps take the tiles' units in turn,
// straight from memory to registers, and add up their sums at the end in a fixed order. The weights
// are on their way before the input is ready. blockDim.x is a multiple of kTiles warps.
#pragma once

#include "cuda/linear/product.cuh"

constexpr int kStreamWarpLimit = 16;
constexpr int kStreamDepth = 2;  // units in a warp's registers

template <class Codec, int kTiles, int kGroups>
__global__ __launch_bounds__(
    kStreamWarpLimit / kTiles * kWarp,
    kTiles == 1 ? 2 : 1) void stream_kernel(const __grid_constant__ ProductArguments in) {
  extern __shared__ float4 partials[];  // [warp][group][tile][lane]
  const Packed &weights = in.weights;
  int lane = threadIdx.x % kWarp;
  int warp = threadIdx.x / kWarp;
  int warps = blockDim.x / kWarp;
  if (!in.settles_routes) let_next_kernel_start();
  InputTile inputs(in, 8 * kGroups);
  if (inputs.count == 0) return;

  TileCursor cursors[kTiles];
#pragma unroll
  for (int t = 0; t < kTiles; t++) {
    cursors[t] = {weights, inputs.expert * weights.tiles + blockIdx.x * kTiles + t};
  }
  if (threadIdx.x == 0 && in.prefetch_bytes) prefetch(cursors[0].codes, in.prefetch_bytes);
  Codec units[kStreamDepth][kTiles];
  auto load_weights = [&](int stage, int unit) {
    if (unit >= weights.units) return;
#pragma unroll
    for (int t = 0; t < kTiles; t++) units[stage][t].load(weights, cursors[t], unit);
  };
#pragma unroll
  for (int stage = 0; stage < kStreamDepth; stage++) load_weights(stage, warp + stage * warps);

  TileWriter<Codec> writer(weights, inputs.expert, blockIdx.x * kTiles + warp % kTiles);
  const uint4 *input_rows[kGroups];
#pragma unroll
  for (int g = 0; g < kGroups; g++) input_rows[g] = inputs.input_row(8 * g + lane / 4);
  uint4 columns[kStreamDepth][kGroups][2];
  auto load_inputs = [&](int stage, int unit) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; i++) {
      int chunk = 8 * unit + Codec::chunk(lane % 4, i % 2);
      bool real = input_rows[i / 2] && 8 * chunk < weights.columns;
      columns[stage][i / 2][i % 2] = real ? __ldca(input_rows[i / 2] + chunk) : uint4{};
    }
  };
  await_inputs();
  if (in.settles_routes) let_next_kernel_start();
#pragma unroll
  for (int stage = 0; stage < kStreamDepth; stage++) load_inputs(stage, warp + stage * warps);

  float sums[kGroups][kTiles][4] = {};
  for (int first = warp; first < weights.units; first += kStreamDepth * warps) {
#pragma unroll
    for (int stage = 0; stage < kStreamDepth; stage++) {
      int unit = first + stage * warps;
      if (unit >= weights.units) break;
#pragma unroll
      for (int t = 0; t < kTiles; t++) {
        uint32_t widened[4][4];
        widen_unit(units[stage][t], weights, widened);
#pragma unroll
        for (int g = 0; g < kGroups; g++) {
          if (g == 0 || 8 * g < inputs.count) multiply_unit(sums[g][t], widened, columns[stage][g]);
        }
      }
      load_weights(stage, unit + kStreamDepth * warps);
      load_inputs(stage, unit + kStreamDepth * warps);
    }
  }

  constexpr int kFragments = kGroups * kTiles;
#pragma unroll
  for (int f = 0; f < kFragments; f++) {
    const float *own = sums[f / kTiles][f % kTiles];
    partials[(warp * kFragments + f) * kWarp + lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  for (int f = warp; f < kFragments; f += warps) {
    int input = f / kTiles * 8 + 2 * (lane % 4);
    int rows[2] = {inputs.output_row(input), inputs.output_row(input + 1)};
    float4 sum = {};
#pragma unroll 4
    for (int w = 0; w < warps; w++) {
      float4 part = partials[(w * kFragments + f) * kWarp + lane];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    writer.write(in, rows[0], sum.x, sum.z);
    writer.write(in, rows[1], sum.y, sum.w);
  }
}
