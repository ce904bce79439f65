// The choice of one token's experts, by a block.
#pragma once

#include "cuda/plan/planner.cuh"

struct RouteArguments : routing_spec {
  route_op op;
  const float *placed_expert_scale;
  const float *placed_selection_bias;
  Routing routing;
};

// For one token on a rank that holds only some experts: moves the tiles of those experts to the
// front, in any order. `place` is this thread's expert in the bank, or NO_EXPERT.
__device__ inline void pack_tiles(const RouteArguments &in, int place, int route) {
  __shared__ int packed;
  if (threadIdx.x == 0) packed = 0;
  int used = __syncthreads_count(place != NO_EXPERT);
  if (place != NO_EXPERT) in.routing.tiles[atomicAdd(&packed, 1)] = {place, route, 1, used};
  if (threadIdx.x >= used && threadIdx.x < in.top_k) in.routing.tiles[threadIdx.x] = {};
}

// What this thread's expert is ranked by under sigmoid routing. Both arrays are scratch space in
// shared memory.
__device__ inline float sigmoid_rank_key(const RouteArguments &in, float affinity, float *keys,
                                         float *group_scores) {
  int expert = threadIdx.x;
  bool real = expert < in.experts;
  float key = affinity + (real && in.placed_selection_bias ? in.placed_selection_bias[expert] : 0);
  if (!in.groups) return key;
  int size = in.experts / in.groups;
  keys[expert] = key;
  __syncthreads();
  if (expert < in.groups) group_scores[expert] = group_score(keys + expert * size, size);
  __syncthreads();
  bool kept = real && group_is_kept(group_scores, in.groups, in.kept_groups, expert / size);
  return kept ? key : -INFINITY;
}

// A block takes a token, with a thread for each expert and its `score`. Each finds its rank by
// counting the experts that beat its own: one pass, where a repeated argmax would take top_k.
template <int kThreadLimit, bool kSigmoid>
__device__ void choose(const RouteArguments &in, int token, float score, float expert_scale) {
  __shared__ __align__(16) float scores[kThreadLimit];
  __shared__ float ranked[kThreadLimit];
  int expert = threadIdx.x;
  bool real = expert < in.experts;
  bool finite = isfinite(score);
  float affinity = score = finite ? score : 0;
  if (kSigmoid) score = sigmoid_rank_key(in, affinity = sigmoid_of(score), scores, ranked);
  scores[expert] = score = real ? score : -INFINITY;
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
  if (real) ranked[rank] = affinity;
  if (chosen) {
    int place = in.op.experts[route] = held_expert(in.held, expert);
    if (route < kExpertBlockRoutes) in.routing.arrivals[route] = {};
    if (in.op.rows == 1) in.routing.tiles[route] = {place, route, 1, in.top_k};
  }
  __syncthreads();

  float total = 0;
#pragma unroll 1
  for (int i = lane_index(); i < (in.renormalize ? in.top_k : in.experts); i += kWarp) {
    total += kSigmoid ? ranked[i] : __expf(ranked[i] - ranked[0]);
  }
  total = lane_sum(total);
  float weight = __fdividef(__expf(score - ranked[0]), total);
  if (kSigmoid) weight = affinity / (in.renormalize ? total + LEAST_AFFINITY_TOTAL : 1) * in.scale;
  if (chosen) in.op.weights[route] = broken ? NAN : weight * expert_scale;
  if (in.held.count && in.op.rows == 1) {
    pack_tiles(in, chosen ? held_expert(in.held, expert) : NO_EXPERT, route);
  }
}

__device__ inline float own_expert_scale(const RouteArguments &in) {
  return threadIdx.x < in.experts && in.placed_expert_scale ? in.placed_expert_scale[threadIdx.x]
                                                            : 1;
}

// What comes before the kernel that chooses, and after it.
RouteArguments begin_routes(Planner &planner, const route_op &op);
void list_routes(Planner &planner, const RouteArguments &in);
