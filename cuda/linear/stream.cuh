// The product for few inputs, where reading the weights is all the cost.
//
// A block takes kTiles tiles and up to 8 * kGroups inputs. Each warp takes a run of the tiles'
// units, straight from memory to registers, and the warps add up their sums at the end in a fixed
// order. The weights are on their way before the input is ready. The warps are a power of two, at
// least kTiles.
#pragma once

#include "cuda/linear/plan.cuh"
#include "cuda/linear/product.cuh"

// Where the run of units of a block's warp starts.
__device__ inline int run_start(const Packed &weights, int warp) {
  return warp * weights.units >> (31 - __clz(blockDim.x / kWarp));
}

// The total of one item from each warp, `stride` apart.
__device__ inline float4 sum_over_warps(const float4 *partials, int stride) {
  float4 sum = {};
#pragma unroll 4
  for (int warp = 0; warp < blockDim.x / kWarp; warp++) {
    float4 part = partials[warp * stride];
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  return sum;
}

template <class Codec, int kTiles, int kGroups>
__global__ __launch_bounds__(
    kStreamWarpLimit *kWarp,
    kGroups == 1 ? 4 - kTiles : 1) void stream_kernel(const __grid_constant__ ProductArguments in) {
  // The units in a warp's registers.
  constexpr int kDepth = sizeof(Codec) * kTiles * kGroups <= 28 ? 3 : 2;
  extern __shared__ float4 partials[];  // [warp][group][tile][lane]
  const Packed &weights = in.weights;
  int lane = lane_index();
  int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // tells the compiler it is uniform
  int warps = blockDim.x / kWarp;
  if (in.routes_settled) let_next_kernel_start();
  InputTile inputs(in, 8 * kGroups);
  if (inputs.count == 0) {
    if (blockIdx.y == 0) await_inputs();  // On a rank that has none of the experts, no other will.
    return;
  }

  int first_unit = run_start(weights, warp);
  int units_left = run_start(weights, warp + 1) - first_unit;
  uint32_t first_tile = inputs.expert * weights.tiles + blockIdx.x * kTiles;
  Cursor<Codec> cursors[kTiles];
#pragma unroll
  for (int t = 0; t < kTiles; t++) cursors[t] = {weights, first_tile + t, uint32_t(first_unit)};
  if (threadIdx.x == 0 && in.prefetch_bytes) prefetch(cursors[0].pieces[0], in.prefetch_bytes);
  Codec units[kDepth][kTiles];
  auto load_weights = [&](int ahead) {
#pragma unroll
    for (int t = 0; t < kTiles; t++) units[ahead % kDepth][t].load(weights, cursors[t], ahead);
  };
#pragma unroll
  for (int ahead = 0; ahead < kDepth; ahead++) {
    if (ahead < units_left) load_weights(ahead);
  }

  TileWriter<Codec> writer;
  constexpr int kFragments = kGroups * kTiles;
  if (warp < kFragments)
    writer = {weights, inputs.expert, int(blockIdx.x) * kTiles + warp % kTiles};
  const uint4 *input_rows[kGroups];
#pragma unroll
  for (int g = 0; g < kGroups; g++) {
    input_rows[g] = inputs.input_row(8 * g + lane / 4) + 8 * first_unit + Codec::chunk(lane % 4, 0);
  }
  uint4 columns[kDepth][kGroups][2];
  auto load_inputs = [&](int ahead) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; i++) {
      const uint4 *from = input_rows[i / 2] + 8 * ahead + Codec::chunk(0, i % 2);
      if (i < 2 || i / 2 * 8 < inputs.count) columns[ahead % kDepth][i / 2][i % 2] = __ldca(from);
    }
  };
  await_inputs();
  if (!in.routes_settled) let_next_kernel_start();
#pragma unroll
  for (int ahead = 0; ahead < kDepth; ahead++) {
    if (ahead < units_left) load_inputs(ahead);
  }

  float sums[kGroups][kTiles][4] = {};
#pragma unroll 1
  for (; units_left > 0; units_left -= kDepth) {
#pragma unroll
    for (int stage = 0; stage < kDepth; stage++) {
      if (stage >= units_left) break;
#pragma unroll
      for (int t = 0; t < kTiles; t++) {
        if constexpr (kGroups == 1 && requires { &Codec::multiply; }) {
          units[stage][t].multiply(weights, sums[0][t], columns[stage][0]);
        } else {
          uint32_t widened[4][4];
          widen_unit(units[stage][t], weights, widened);
#pragma unroll
          for (int g = 0; g < kGroups; g++) {
            if (g == 0 || 8 * g < inputs.count)
              multiply_unit(sums[g][t], widened, columns[stage][g]);
          }
        }
      }
      if (stage + kDepth >= units_left) continue;
      load_weights(stage + kDepth);
      load_inputs(stage + kDepth);
    }
#pragma unroll
    for (auto &cursor : cursors) cursor.advance(kDepth);
#pragma unroll
    for (auto &row : input_rows) row += 8 * kDepth;
  }

#pragma unroll
  for (int f = 0; f < kFragments; f++) {
    const float *own = sums[f / kTiles][f % kTiles];
    partials[(warp * kFragments + f) * kWarp + lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  for (int f = warp; f < kFragments; f += warps) {
    int input = f / kTiles * 8 + 2 * (lane % 4);
    int rows[2] = {inputs.output_row(input), inputs.output_row(input + 1)};
    float4 sum = sum_over_warps(partials + f * kWarp + lane, kFragments * kWarp);
    writer.write(in, rows[0], sum.x, sum.z);
    writer.write(in, rows[1], sum.y, sum.w);
  }
}
