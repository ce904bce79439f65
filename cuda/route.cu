// The choice of experts (route_op), and the lists by which expert banks find their tokens.
#include "cuda/choose.cuh"
#include "cuda/linear/fp8.cuh"

namespace {

constexpr int kExpertLimit = 1024;  // a thread for each
constexpr int kRoutesAtOnce = 8;
constexpr int kSliceRoutes = 2048;

template <bool kSigmoid>
__global__ __launch_bounds__(kExpertLimit) void choose_kernel(const RouteArguments in) {
  let_next_kernel_start();
  float expert_scale = own_expert_scale(in);
  await_inputs();
  float score = in.op.scores[blockIdx.x * in.experts + min(threadIdx.x, in.experts - 1)];
  choose<kExpertLimit, kSigmoid>(in, blockIdx.x, score, expert_scale);
}

// The sum of `value` over the threads before this one, and over the whole block.
__device__ int sum_before(int value, int (&partials)[kWarp], int *total) {
  int lane = lane_index();
  int warp = threadIdx.x / kWarp;
  int running = lanes_through(value);
  if (lane == kWarp - 1) partials[warp] = running;
  __syncthreads();
  *total = __reduce_add_sync(kAllLanes, lane < blockDim.x / kWarp ? partials[lane] : 0);
  return __reduce_add_sync(kAllLanes, lane < warp ? partials[lane] : 0) + running - value;
}

// Each block sorts a slice of the routes.
__host__ __device__ int slice_routes(const RouteArguments &in, int blocks) {
  return DIVIDE_UP(in.op.rows * in.top_k, blocks);
}

// How many of a block's warps sort. Each takes a run of the slice, and has a count for each expert.
__host__ __device__ int sorting_warps(const RouteArguments &in, int blocks, int threads) {
  constexpr int kCountLimit = 8192;
  return MIN(MIN(threads / kWarp, kCountLimit / in.experts),
             DIVIDE_UP(slice_routes(in, blocks), kWarp));
}

// Calls visit(route, its expert) for this warp's run of the routes from `start` to `end`, in order,
// with all lanes together. Those past the end get -1 and NO_EXPERT.
template <class Visit>
__device__ void for_each_route(const RouteArguments &in, int start, int end, int warps,
                               Visit visit) {
  int share = DIVIDE_UP(end - start, warps);
  end = min(end, start + int(warp_index() + 1) * share);
  for (int first = start + warp_index() * share; first < end; first += kRoutesAtOnce * kWarp) {
    int experts[kRoutesAtOnce];
#pragma unroll
    for (int i = 0; i < kRoutesAtOnce; i++) {
      int route = first + i * kWarp + lane_index();
      experts[i] = route < end ? in.op.experts[route] : NO_EXPERT;
    }
#pragma unroll
    for (int i = 0; i < kRoutesAtOnce && first + i * kWarp < end; i++) {
      int route = first + i * kWarp + lane_index();
      visit(route < end ? route : -1, experts[i]);
    }
  }
}

// The lanes whose value is this one's. `__match_any_sync` takes a turn for each value.
__device__ unsigned lanes_with(int value, int highest) {
  unsigned peers = kAllLanes;
  for (int bit = 1; bit <= highest; bit *= 2) {
    unsigned ones = __ballot_sync(kAllLanes, value & bit);
    peers &= value & bit ? ones : ~ones;
  }
  return peers;
}

struct SortArguments : RouteArguments {
  Fp8Routing fp8;
};

// Cuts each thread's `count` routes from `first` into tiles of up to `size`. Returns their number.
__device__ int cut_tiles(RouteTile *tiles, int size, int first, int count, int (&partials)[kWarp]) {
  int all_tiles, tile = sum_before(DIVIDE_UP(count, size), partials, &all_tiles);
  if (threadIdx.x == 0 && all_tiles == 0) tiles[0] = {};
  for (int at = 0; at < count; at += size) {
    tiles[tile++] = {int(threadIdx.x), first + at, min(size, count - at), all_tiles};
  }
  return all_tiles;
}

// A counting sort by expert. It is stable, since the order in which a product adds may depend on a
// route's tile, and a step must repeat exactly. Each block counts all routes, so none awaits
// another.
__global__ __launch_bounds__(kExpertLimit) void group_kernel(const SortArguments in) {
  __shared__ int partials[3][kWarp];
  // Counts for each expert, [warps + 2][experts]: of the earlier blocks' slices, of each sorting
  // warp, and of the later blocks' slices.
  int *cursors = reinterpret_cast<int *>(dynamic_shared());
  int *own = cursors + (1 + warp_index()) * in.experts;
  const Routing &out = in.routing;
  int expert = threadIdx.x, warps = sorting_warps(in, gridDim.x, blockDim.x);
  int routes = in.op.rows * in.top_k, start = min(routes, blockIdx.x * slice_routes(in, gridDim.x));
  int end = min(routes, start + slice_routes(in, gridDim.x));
  let_next_kernel_start();
  for (int i = threadIdx.x; i < (warps + 2) * in.experts; i += blockDim.x) cursors[i] = 0;
  __syncthreads();
  await_inputs();
  for_each_route(in, start, end, warps, [&](int, int chosen) {
    if (chosen != NO_EXPERT) atomicAdd(&own[chosen], 1);
  });
  for_each_route(in, 0, gridDim.x > 1 ? routes : 0, blockDim.x / kWarp, [&](int route, int chosen) {
    if (chosen == NO_EXPERT || (route >= start && route < end)) return;
    atomicAdd(&cursors[(route >= end) * (warps + 1) * in.experts + chosen], 1);
  });
  __syncthreads();

  int counts = expert < in.experts ? warps + 2 : 0, count = 0;
  for (int i = 0; i < counts; i++) count += cursors[i * in.experts + expert];
  int all_routes;
  int first = sum_before(count, partials[0], &all_routes);
  for (int i = counts - 1, next = first + count; i >= 0; i--) {
    cursors[i * in.experts + expert] = next -= cursors[i * in.experts + expert];
  }
  if (blockIdx.x == 0) {
    if (in.fp8.places) cut_tiles(in.fp8.tiles, 2 * out.tile_size, first, count, partials[2]);
    int all_tiles = cut_tiles(out.tiles, out.tile_size, first, count, partials[1]);
    for (int i = all_tiles + threadIdx.x; i < out.tile_count; i += blockDim.x) out.tiles[i] = {};
  }
  __syncthreads();
  for_each_route(in, start, end, warps, [&](int route, int chosen) {
    unsigned peers = lanes_with(chosen + 1, in.experts);
    int before = __popc(peers & ((1U << lane_index()) - 1));
    int place = chosen == NO_EXPERT ? -1 : own[chosen] + before;
    if (place >= 0) out.route_list[place] = route;
    if (in.fp8.places && route >= 0) in.fp8.places[route] = place;
    __syncwarp();
    if (chosen != NO_EXPERT && before == 0) own[chosen] += __popc(peers);
    __syncwarp();
  });
}

}  // namespace

Routing routing_lists(Planner &planner, const route_op &op) {
  Workload work = routed_workload(planner, op.rows, *op.routing);
  size_t routes = size_t(op.rows) * op.routing->top_k;
  return {planner.buffer<int32_t>(Buffer::kRouteList, routes),
          planner.buffer<RouteTile>(Buffer::kRouteTiles, routes), work.route_tiles,
          work.route_tile_size,
          planner.buffer<RouteArrivals>(Buffer::kRouteArrivals, MIN(routes, kExpertBlockRoutes))};
}

// These lists follow those of `routing_lists` in the same buffers.
Fp8Routing fp8_routing_lists(Planner &planner, const route_op &op) {
  if (!planner.hopper || !takes_clusters(op.rows, op.routing)) return {};
  size_t routes = size_t(op.rows) * op.routing->top_k;
  return {planner.buffer<int32_t>(Buffer::kRouteList, 2 * routes) + routes,
          planner.buffer<RouteTile>(Buffer::kRouteTiles, 2 * routes) + routes};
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
  int threads = ROUND_UP(MIN(kExpertLimit, MAX(in.experts, in.op.rows * in.top_k / 2)), kWarp);
  int blocks = MIN(DIVIDE_UP(in.op.rows * in.top_k, kSliceRoutes), planner.multiprocessors);
  int shared_bytes = (sorting_warps(in, blocks, threads) + 2) * in.experts * sizeof(int);
  if (in.op.rows > 1 && (planner.sorts_routes || planner.resources.offload))
    planner.launch(group_kernel, {dim3(blocks), threads, shared_bytes},
                   {in, fp8_routing_lists(planner, in.op)});
  if (planner.resources.offload) plan_fetch_experts(planner, in.op);
}

void plan_route(Planner &planner, const route_op &op) {
  RouteArguments in = begin_routes(planner, op);
  planner.launch(in.sigmoid ? choose_kernel<true> : choose_kernel<false>,
                 {dim3(op.rows), ROUND_UP(in.experts, kWarp)}, in);
  list_routes(planner, in);
}
