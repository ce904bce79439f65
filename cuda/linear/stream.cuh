// The product for few inputs, where reading the weights is all the cost.
//
// A team of warps takes kTiles tiles and up to 8 * kGroups inputs. Each warp takes a run of the
// tiles' units, straight from memory to registers, and the team adds up its sums at the end in a
// fixed order. The weights are on their way before the input is ready. A block holds one team or
// several, and a team's warps are a multiple of kTiles.
#pragma once

#include "cuda/linear/plan.cuh"
#include "cuda/linear/product.cuh"

// Where the run of units of a team's warp starts.
__device__ inline int run_start(const ProductArguments &in, uint32_t warp) {
  return warp * in.weights.units / in.warps;
}

// The total of one item from each warp, `stride` apart.
__device__ inline float4 sum_over_warps(const float4 *partials, int warps, int stride) {
  float4 sum = {};
#pragma unroll 4
  for (int warp = 0; warp < warps; warp++) {
    float4 part = partials[warp * stride];
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  return sum;
}

template <class Codec, int kTiles, int kGroups>
__global__ __maxnreg__(kGroups > 1 ? 255
                       : kTiles > 1
                           ? 128
                           : 80) void stream_kernel(const __grid_constant__ ProductArguments in) {
  // The units in a warp's registers.
  constexpr int kDepth = sizeof(Codec) * kTiles * kGroups <= 28 ? 3 : 2;
  constexpr int kAhead = 6;  // how far ahead of its place it asks for units into L2
  constexpr int kFragments = kGroups * kTiles;
  extern __shared__ float4 all_partials[];  // [team][warp][group][tile][lane]
  const Packed &weights = in.weights;
  int lane = lane_index();
  uint32_t warps = in.warps;
  uint32_t team = __shfl_sync(kAllLanes, threadIdx.x / kWarp / warps, 0);  // known to be uniform
  int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - team * warps;
  float4 *partials = all_partials + team * warps * kFragments * kWarp;
  if (!in.settles) let_next_kernel_start();
  InputTile inputs(in, 8 * kGroups);
  if (inputs.count == 0) {
    if (blockIdx.y == 0) await_inputs();  // On a rank that has none of the experts, no other will.
    return;
  }
  int tile = (blockIdx.x * (blockDim.x / kWarp / warps) + team) * kTiles;
  if (tile >= weights.tiles) return;
  if (in.input_settled) __threadfence();  // In place of the wait, it drops stale lines from L1.

  int first_unit = run_start(in, warp);
  int units_left = run_start(in, warp + 1) - first_unit;
  uint32_t first_tile = inputs.expert * weights.tiles + tile;
  Cursor<Codec> cursors[kTiles];
#pragma unroll
  for (int t = 0; t < kTiles; t++) cursors[t] = {weights, first_tile + t, uint32_t(first_unit)};
  auto prefetch_weights = [&](int ahead) {
#pragma unroll
    for (auto &cursor : cursors) cursor.prefetch_units(ahead, kDepth);
  };
  Codec units[kDepth][kTiles];
  auto load_weights = [&](int ahead) {
#pragma unroll
    for (int t = 0; t < kTiles; t++) units[ahead % kDepth][t].load(weights, cursors[t], ahead);
  };
#pragma unroll
  for (int ahead = 0; ahead < kDepth; ahead++) {
    if (ahead < units_left) load_weights(ahead);
  }

  for (int ahead = kDepth; ahead < min(kAhead, units_left); ahead += kDepth) {
    prefetch_weights(ahead);
  }
#pragma unroll
  for (int which = PLANE_SCALES; which < PLANE_ROW_SCALES; which++) {
    uint32_t bytes = in.side_bytes[which];
    if (warp + lane == 0 && bytes) {
      prefetch(weights.planes[which] + size_t{first_tile} * bytes, kTiles * bytes);
    }
  }

  TileWriter<Codec> writer;
  if (warp < kFragments) writer = {weights, inputs.expert, tile + warp % kTiles};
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
  if (!in.input_settled) {
    await_inputs();
    let_next_kernel_start();
  }
#pragma unroll
  for (int ahead = 0; ahead < kDepth; ahead++) {
    if (ahead < units_left) load_inputs(ahead);
  }

  float sums[kGroups][kTiles][4] = {};
#pragma unroll 1
  for (; units_left > 0; units_left -= kDepth) {
    if (kAhead < units_left) prefetch_weights(kAhead);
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
  if (in.input_settled && (in.settles || blockIdx.x == 0)) await_inputs();
  let_next_kernel_start();

#pragma unroll
  for (int f = 0; f < kFragments; f++) {
    const float *own = sums[f / kTiles][f % kTiles];
    partials[(warp * kFragments + f) * kWarp + lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  for (int f = warp; f < kFragments; f += warps) {
    int input = f / kTiles * 8 + 2 * (lane % 4);
    int rows[2] = {inputs.output_row(input), inputs.output_row(input + 1)};
    float4 sum = sum_over_warps(partials + f * kWarp + lane, warps, kFragments * kWarp);
    writer.write(in, rows[0], sum.x, sum.z);
    writer.write(in, rows[1], sum.y, sum.w);
  }
}
