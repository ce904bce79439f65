// The choice of experts (route_op), and the lists by which expert banks find their tokens.
#include "cuda/gpu.cuh"
#include "cuda/linear/plan.cuh"

namespace {

constexpr int kExpertLimit = 1024;  // a thread for each

struct RouteArguments {
  route_op op;
  int experts;
  int top_k;
  bool renormalize;
  const float *expert_scale;
  Routing routing;
  index_range held;
};

// A block takes a token. Each thread counts the experts that beat its own, which takes one pass
// where picking the best again and again would take top_k.
__global__ __launch_bounds__(kExpertLimit) void choose_kernel(const RouteArguments in) {
  __shared__ __align__(16) uint32_t keys[kExpertLimit];
  __shared__ float partials[kWarp];
  int expert = threadIdx.x;
  bool real = expert < in.experts;
  let_next_kernel_start();
  float expert_scale = real && in.expert_scale ? in.expert_scale[expert] : 1;
  await_inputs();

  float score = real ? in.op.scores[blockIdx.x * in.experts + expert] : 0;
  uint32_t key = keys[expert] = real ? sort_key(score) : 0;
  bool broken = __syncthreads_or(!isfinite(score));
  int rank = 0;
  uint32_t best = 0;
#pragma unroll 32
  for (int other = 0; other < blockDim.x / kWarp * kWarp; other++) {
    rank += keys[other] > key || (keys[other] == key && other < expert);
    best = max(best, keys[other]);
  }
  bool chosen = real && rank < in.top_k;
  float weight = real && (chosen || !in.renormalize) ? expf(score - from_sort_key(best)) : 0;
  weight /= block_sum(weight, partials);
  if (!chosen) return;

  int route = blockIdx.x * in.top_k + rank;
  int place = in.op.experts[route] = held_expert(in.held, expert);
  in.op.weights[route] = broken ? NAN : weight * expert_scale;
  if (in.op.rows == 1) {  // One token's routes are already grouped.
    in.routing.route_list[route] = route;
    in.routing.tiles[route] = {place, route, place != NO_EXPERT};
  }
}

// The sum of `value` over the threads before this one, and over the whole block.
__device__ int sum_before(int value, int (&partials)[kWarp], int *total) {
  int lane = threadIdx.x % kWarp;
  int warp = threadIdx.x / kWarp;
  int running = value;
  for (int step = 1; step < kWarp; step *= 2) {
    int earlier = __shfl_up_sync(kAllLanes, running, step);
    if (lane >= step) running += earlier;
  }
  if (lane == kWarp - 1) partials[warp] = running;
  __syncthreads();
  *total = __reduce_add_sync(kAllLanes, partials[lane]);
  return __reduce_add_sync(kAllLanes, lane < warp ? partials[lane] : 0) + running - value;
}

// A counting sort by expert, in one block. The order within an expert varies from run to run, but
// no result depends on it: a product's columns are independent.
__global__ __launch_bounds__(kExpertLimit) void group_kernel(const RouteArguments in) {
  __shared__ int cursors[kExpertLimit];
  __shared__ int partials[2][kWarp];
  const Routing &out = in.routing;
  int expert = threadIdx.x;
  int routes = in.op.rows * in.top_k;
  let_next_kernel_start();
  cursors[expert] = 0;
  __syncthreads();
  await_inputs();
  for (int i = threadIdx.x; i < routes; i += kExpertLimit) {
    if (in.op.experts[i] != NO_EXPERT) atomicAdd(&cursors[in.op.experts[i]], 1);
  }
  __syncthreads();

  int count = cursors[expert];
  int all_routes, all_tiles;
  int first = cursors[expert] = sum_before(count, partials[0], &all_routes);
  int tile = sum_before(DIVIDE_UP(count, out.tile_size), partials[1], &all_tiles);
  for (int done = 0; done < count; done += out.tile_size) {
    out.tiles[tile++] = {expert, first + done, min(out.tile_size, count - done)};
  }
  for (int i = all_tiles + threadIdx.x; i < out.tile_count; i += kExpertLimit) out.tiles[i] = {};
  for (int i = threadIdx.x; i < routes; i += kExpertLimit) {
    if (in.op.experts[i] != NO_EXPERT) out.route_list[atomicAdd(&cursors[in.op.experts[i]], 1)] = i;
  }
}

}  // namespace

status reserve_route(Gpu &gpu, const backend_limits &limits) {
  size_t routes = 0;
  for (int i = 0; i < limits.model->layer_count; i++) {
    const router_block &router = limits.model->layers[i].router;
    if (!router.scores) continue;
    if (router.scores->rows > kExpertLimit) {
      return failure(STATUS_UNIMPLEMENTED, "%s: %d experts are more than the %d that a GPU runs",
                     router.scores->name, router.scores->rows, kExpertLimit);
    }
    routes = MAX(routes, size_t(limits.tokens) * router.top_k);
  }
  TRY(gpu.allocate_array(routes, &gpu.routing.route_list));
  return gpu.allocate_array(routes, &gpu.routing.tiles);
}

void run_route(Gpu &gpu, const route_op &op) {
  const router_block &router = *op.router;
  int experts = router.scores->rows;
  int held = router.held.count ? router.held.count : experts;
  int routes = op.rows * router.top_k;
  Routing &routing = gpu.routing;
  routing.tile_size = routed_tile_size(op.rows, router.top_k, experts);
  routing.tile_count = op.rows == 1 ? routes : MIN(routes, routes / routing.tile_size + held);
  routing.settled = false;
  RouteArguments in = {
      op,      experts,    router.top_k, router.renormalize, placed_or_null(router.expert_scale),
      routing, router.held};
  gpu.launch(choose_kernel, {dim3(op.rows), ROUND_UP(experts, kWarp)}, in);
  if (op.rows > 1) gpu.launch(group_kernel, {dim3(1), kExpertLimit}, in);
  if (gpu.offload) fetch_experts(gpu, op);
}
