// The choice of one token's experts, by a block.
#pragma once

#include "cuda/gpu.cuh"

struct RouteArguments {
  route_op op;
  int experts;
  int top_k;
  bool renormalize;
  const float *expert_scale;
  Routing routing;
  index_range held;
};

// Of a lone token's tiles, keeps those of held experts, in any order. `place` is this thread's.
__device__ inline void pack_tiles(const RouteArguments &in, int place, int route) {
  __shared__ int packed;
  if (threadIdx.x == 0) packed = 0;
  int used = __syncthreads_count(place != NO_EXPERT);
  if (place != NO_EXPERT) in.routing.tiles[atomicAdd(&packed, 1)] = {place, route, 1, used};
  if (threadIdx.x >= used && threadIdx.x < in.top_k) in.routing.tiles[threadIdx.x] = {};
}

// A block takes a token, with a thread for each expert, whose score this is. Each counts the
// experts that beat its own, which takes one pass where picking the best again and again would take
// top_k.
template <int kThreadLimit>
__device__ void choose(const RouteArguments &in, int token, float score, float expert_scale) {
  __shared__ __align__(16) float scores[kThreadLimit];
  __shared__ float ranked[kThreadLimit];
  int expert = threadIdx.x;
  bool real = expert < in.experts;
  bool finite = isfinite(score);
  scores[expert] = score = !real ? -INFINITY : finite ? score : 0;
  bool broken = __syncthreads_or(real && !finite);

  // Counting in floats keeps the integer pipe for the comparisons. Earlier experts win ties.
  float below = nextafterf(score, -INFINITY);
  float beaten[4] = {};
#pragma unroll 1
  for (int first = 0; first < in.experts && real; first += kWarp) {
    const float *others = scores + first;
    if (first == expert / kWarp * kWarp) {
#pragma unroll
      for (int i = 0; i < kWarp; i++)
        beaten[i % 4] += exceeds(others[i], i < lane_index() ? below : score);
    } else {
#pragma unroll
      for (int i = 0; i < kWarp; i++)
        beaten[i % 4] += exceeds(others[i], first < expert ? below : score);
    }
  }
  int rank = (beaten[0] + beaten[1]) + (beaten[2] + beaten[3]);
  bool chosen = real && rank < in.top_k;
  int route = token * in.top_k + rank;
  if (real) ranked[rank] = score;
  if (chosen) {
    int place = in.op.experts[route] = held_expert(in.held, expert);
    if (in.op.rows == 1) in.routing.tiles[route] = {place, route, 1, in.top_k};
  }
  __syncthreads();

  float total = 0;
#pragma unroll 1
  for (int i = lane_index(); i < (in.renormalize ? in.top_k : in.experts); i += kWarp) {
    total += __expf(ranked[i] - ranked[0]);
  }
  float weight = __fdividef(__expf(score - ranked[0]), lane_sum(total));
  if (chosen) in.op.weights[route] = broken ? NAN : weight * expert_scale;
  if (in.held.count && in.op.rows == 1) {
    pack_tiles(in, chosen ? held_expert(in.held, expert) : NO_EXPERT, route);
  }
}

__device__ inline float own_expert_scale(const RouteArguments &in) {
  return threadIdx.x < in.experts && in.expert_scale ? in.expert_scale[threadIdx.x] : 1;
}

// What comes before the kernel that chooses, and after it.
RouteArguments begin_routes(Gpu &gpu, const route_op &op);
void list_routes(Gpu &gpu, const RouteArguments &in);
