// Fuses an add-norm, the router's product and the choice of experts, for a few tokens on Hopper.
#include "cuda/add_norm.cuh"
#include "cuda/choose.cuh"
#include "cuda/linear/product_plan.cuh"

namespace {

// A token takes a cluster of 8 blocks, so Hopper's 132 multiprocessors hold this many at once.
constexpr int kFusedTokenLimit = 16;

struct AddNormRouteArguments {
  WeightSource router;
  AddNormArguments add_norm;
  RouteArguments route;
};

constexpr int kFusedWarps = 8;
constexpr int kFewUnits = 4, kUnitLimit = 6;  // in a slice
constexpr uint32_t kFusedSlotBytes = kSlotHeadBytes + DenseCodec::kUnits * DenseCodec::kUnitBytes;

// A warp's tiles of the router's weights for its block's slice: kUnits of each. Up to kUnitLimit
// units are in registers, and two more stay in their slot.
template <int kTiles, int kUnits>
struct RouterTiles {
  static constexpr int kHeld = MIN(kTiles * kUnits, kUnitLimit);
  static_assert(kTiles * kUnits <= kHeld + DenseCodec::kUnits);
  UnitWeights weights[kHeld] = {};
  const uint8_t *last_slot = dynamic_shared() + warp_index() * kFusedSlotBytes + kSlotHeadBytes;
  int last_units = 0;

  // The weights come through TMA, since ordinary loads that wait for memory would hold up the
  // product that shares the multiprocessor.
  __device__ explicit RouterTiles(const WeightSource &router) {
    int units = slice_columns(router.weights.columns) / kUnitColumns;
    int first = blockIdx.x * units, first_tile = warp_index() * kTiles;
    units = first_tile < router.weights.tiles ? min(units, router.weights.units - first) : 0;
    auto next_run = [=, tile = 0]() mutable {
      Run run = {uint32_t(first_tile + tile) * kTileRows, first, first + units};
      return tile++ < kTiles ? run : Run{};
    };
    Rings rings = {0, kFusedSlotBytes, kFusedSlotBytes};
    WeightPipeline<DenseCodec, 1, decltype(next_run)> pipeline(router, rings, dynamic_shared(),
                                                               next_run);
    pipeline.trickle(0);
    pipeline.fill();
#pragma unroll
    for (int i = 0; i < MIN(kTiles * kUnits, kHeld + 1); i++) {
      int unit = i % kUnits;
      if (unit >= units) continue;
      if (unit % DenseCodec::kUnits == 0) pipeline.await();
      if (i == kHeld) {
        last_units = units - unit;
        break;
      }
      DenseCodec codec = pipeline.open();
      codec.load(unit % DenseCodec::kUnits);
      widen_unit(codec, weights[i]);
      if ((unit + 1) % DenseCodec::kUnits == 0 || unit + 1 == units) pipeline.refill();
    }
  }

  // The scores of a tile's rows 2g and 2g + 1.
  __device__ float2 multiply(int tile, const uint4 *input) const {
    float sums[kUnits / 2][4] = {};
#pragma unroll
    for (int unit = 0; unit < kUnits; unit++) {
      UnitInputs columns;
      load_unit_inputs(columns, [&](int chunk) { return input + 8 * unit + chunk; });
      if (int i = tile * kUnits + unit; i < kHeld) {
        multiply_unit(sums[unit / 2], weights[i], columns);
      } else if (i - kHeld < last_units) {
        DenseCodec codec({}, last_slot);
        codec.load(i - kHeld);
        multiply_few(sums[unit / 2], codec, columns);
      }
    }
    float2 total = {};
#pragma unroll
    for (auto &chain : sums) total.x += chain[0], total.y += chain[2];
    return total;
  }
};

// A cluster takes a token. Each block adds and normalizes a slice of its row and multiplies that by
// the router's weights, which it has fetched beforehand. The first block adds up the scores, and
// chooses. Its registers leave room for the experts' blocks, which would otherwise start late.
template <int kTiles, int kUnits, bool kSigmoid>
__global__ __maxnreg__((48 + 16 * RouterTiles<kTiles, kUnits>::kHeld)) void add_norm_route_kernel(
    const __grid_constant__ AddNormRouteArguments in) {
  if constexpr (kHopper) {
    __shared__ uint4 input[8 * kUnits];
    __shared__ ClusterSums sums;
    __shared__ float2 scores[kAddNormCluster][kFusedWarps * kWarp / 2];
    __shared__ Barrier scored;
    const Packed &router = in.router.weights;
    int width = in.add_norm.op.width;
    let_next_kernel_start();
    sums.init(width);
    if (threadIdx.x == 0) {
      scored.init(1);
      scored.arrive_expecting(kAddNormCluster * kTiles * blockDim.x / 4 * sizeof(float2));
    }
    for (int i = threadIdx.x; i < 8 * kUnits; i += blockDim.x) input[i] = {};
    sync_cluster();
    float bias = router.bias && threadIdx.x < router.rows ? router.bias[threadIdx.x] : 0;
    float expert_scale = own_expert_scale(in.route);
    RouterTiles<kTiles, kUnits> tiles(in.router);

    if (warp_index() < slice_warps(width)) {
      add_norm_slice<0>(in.add_norm, sums)
          .store(reinterpret_cast<bf16 *>(input) + 4 * threadIdx.x,
                 slice_columns(width) - 4 * threadIdx.x);
    }
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) {
      float2 pair = tiles.multiply(tile, input);
      int at = (threadIdx.x / kWarp * kTiles + tile) * kRowPairs + lane_index() / 4;
      if (threadIdx.x % 4 == 0) send_to_block(0, &scores[blockIdx.x][at], pair, scored);
    }
    if (blockIdx.x > 0) return;
    scored.await(0);
    float score = 0;
#pragma unroll
    for (auto &part : scores) score += reinterpret_cast<float *>(part)[threadIdx.x];
    choose<kFusedWarps * kWarp, kSigmoid>(in.route, blockIdx.y, score + bias, expert_scale);
  }
}

template <int kTiles, int kUnits>
auto kernel_for(const routing_spec &routing) {
  return routing.sigmoid ? add_norm_route_kernel<kTiles, kUnits, true>
                         : add_norm_route_kernel<kTiles, kUnits, false>;
}

// The tiles that each warp takes.
int warp_tiles(const Packed &router) {
  return DIVIDE_UP(router.tiles, kFusedWarps);
}

}  // namespace

bool fuses_router(const Card &card, const placed_matrix &scores, int tokens) {
  const Packed &router = scores.segments[0].weights;
  return card.hopper && tokens <= kFusedTokenLimit && scores.segments.size() == 1 &&
         router.is_dense() && !router.order && warp_tiles(router) <= 2 &&
         slice_columns(router.columns) <=
             (warp_tiles(router) == 1 ? kUnitLimit : kFewUnits) * kUnitColumns;
}

// The kernel multiplies the add-norm's last output.
bool fuses_router(const Card &card, const add_norm_op &add_norm, const linear_op &scores) {
  const operand *last = nullptr;
  for (const add_norm_output &output : add_norm.outputs) last = output.norm ? output.values : last;
  return last == scores.input && !add_norm.branches[1].sums && !add_norm.sum_norm &&
         fuses_router(card, *scores.matrix->placed, scores.rows);
}

void plan_add_norm_route(Planner &planner, const add_norm_op &add_norm, const linear_op &scores,
                         const route_op &routes) {
  const Packed &router = scores.matrix->placed->segments[0].weights;
  int warps = MAX(slice_warps(add_norm.width), router.tiles / warp_tiles(router));
  AddNormRouteArguments in = {{describe_dense(planner, router), router},
                              AddNormArguments(add_norm),
                              begin_routes(planner, routes)};
  LaunchShape shape = {.grid = dim3(kAddNormCluster, add_norm.rows),
                       .threads = warps * kWarp,
                       .shared_bytes = int(warps * kFusedSlotBytes),
                       .cluster = kAddNormCluster};
  bool few = slice_columns(router.columns) <= kFewUnits * kUnitColumns;
  planner.launch(warp_tiles(router) == 2 ? kernel_for<2, kFewUnits>(in.route)
                 : few                   ? kernel_for<1, kFewUnits>(in.route)
                                         : kernel_for<1, kUnitLimit>(in.route),
                 shape, in);
  list_routes(planner, in.route);
}
