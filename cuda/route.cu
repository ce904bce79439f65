// The choice of experts (route_op), and the lists by which expert banks find their tokens.
#include "cuda/choose.cuh"
#include "cuda/linear/product_plan.cuh"

namespace {

constexpr int kExpertLimit = 1024;  // a thread for each
constexpr int kRoutesAtOnce = 8;

__global__ __launch_bounds__(kExpertLimit) void choose_kernel(const RouteArguments in) {
  let_next_kernel_start();
  float expert_scale = own_expert_scale(in);
  await_inputs();
  float score = in.op.scores[blockIdx.x * in.experts + min(threadIdx.x, in.experts - 1)];
  choose<kExpertLimit>(in, blockIdx.x, score, expert_scale);
}

// The sum of `value` over the threads before this one, and over the whole block.
__device__ int sum_before(int value, int (&partials)[kWarp], int *total) {
  int lane = lane_index();
  int warp = threadIdx.x / kWarp;
  int running = value;
  for (int step = 1; step < kWarp; step *= 2) {
    int earlier = __shfl_up_sync(kAllLanes, running, step);
    if (lane >= step) running += earlier;
  }
  if (lane == kWarp - 1) partials[warp] = running;
  __syncthreads();
  *total = __reduce_add_sync(kAllLanes, lane < blockDim.x / kWarp ? partials[lane] : 0);
  return __reduce_add_sync(kAllLanes, lane < warp ? partials[lane] : 0) + running - value;
}

// Calls visit(route, its expert) for this thread's share of the routes that have one.
template <class Visit>
__device__ void for_each_route(const RouteArguments &in, Visit visit) {
  int routes = in.op.rows * in.top_k;
  for (int first = threadIdx.x; first < routes; first += kRoutesAtOnce * blockDim.x) {
    int experts[kRoutesAtOnce];
#pragma unroll
    for (int i = 0; i < kRoutesAtOnce; i++) {
      int route = first + i * blockDim.x;
      experts[i] = route < routes ? in.op.experts[route] : NO_EXPERT;
    }
#pragma unroll
    for (int i = 0; i < kRoutesAtOnce; i++) {
      if (experts[i] != NO_EXPERT) visit(first + i * blockDim.x, experts[i]);
    }
  }
}

// A counting sort by expert, in one block. The order within an expert varies from run to run, but
// no result depends on it: a product's columns are independent. An expert that fills several tiles
// never gets a last tile of one route: the one-input path sums in another order, and which route
// took it would vary.
__global__ __launch_bounds__(kExpertLimit) void group_kernel(const RouteArguments in) {
  __shared__ int cursors[kExpertLimit];
  __shared__ int partials[2][kWarp];
  const Routing &out = in.routing;
  int expert = threadIdx.x;
  let_next_kernel_start();
  cursors[expert] = 0;
  __syncthreads();
  await_inputs();
  for_each_route(in, [&](int, int chosen) { atomicAdd(&cursors[chosen], 1); });
  __syncthreads();

  int count = cursors[expert];
  int all_routes, all_tiles;
  int first = cursors[expert] = sum_before(count, partials[0], &all_routes);
  int tile = sum_before(DIVIDE_UP(count, out.tile_size), partials[1], &all_tiles);
  for (int left = count, size; left > 0; left -= size) {
    size = left == out.tile_size + 1 ? left - 2 : min(out.tile_size, left);
    out.tiles[tile++] = {expert, first + count - left, size, all_tiles};
  }
  for (int i = all_tiles + threadIdx.x; i < out.tile_count; i += blockDim.x) out.tiles[i] = {};
  for_each_route(
      in, [&](int route, int chosen) { out.route_list[atomicAdd(&cursors[chosen], 1)] = route; });
}

}  // namespace

Routing routing_lists(Planner &planner, const route_op &op) {
  Workload work = routed_workload(planner, op.rows, *op.routing);
  size_t routes = size_t(op.rows) * op.routing->top_k;
  return {planner.buffer<int32_t>(Buffer::kRouteList, routes),
          planner.buffer<RouteTile>(Buffer::kRouteTiles, routes), work.route_tiles,
          work.route_tile_size};
}

RouteArguments begin_routes(Planner &planner, const route_op &op) {
  const routing_spec &spec = *op.routing;
  if (spec.experts > kExpertLimit) {
    planner.note(failure(STATUS_UNIMPLEMENTED, "%d experts are more than the %d that a GPU runs",
                         spec.experts, kExpertLimit));
  }
  return {spec, op, placed_or_null(spec.expert_scale), placed_or_null(spec.selection_bias),
          routing_lists(planner, op)};
}

void list_routes(Planner &planner, const RouteArguments &in) {
  int threads = MIN(kExpertLimit, MAX(in.experts, in.op.rows * in.top_k / kRoutesAtOnce));
  if (in.op.rows > 1) planner.launch(group_kernel, {dim3(1), ROUND_UP(threads, kWarp)}, in);
  if (planner.resources.offload) plan_fetch_experts(planner, in.op);
}

void plan_route(Planner &planner, const route_op &op) {
  RouteArguments in = begin_routes(planner, op);
  planner.launch(choose_kernel, {dim3(op.rows), ROUND_UP(in.experts, kWarp)}, in);
  list_routes(planner, in);
}
