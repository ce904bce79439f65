#include <algorithm>
#include <numeric>
#include <optional>

#include "cuda/linear/fp8.cuh"

namespace {

constexpr int kDepthLimit = 16;  // of a ring
constexpr int kNamedBarriers = 15;
constexpr int kMediumDenseInputs = 48;     // above which cuBLASLt is faster
constexpr int kLeastRingBytes = 40 << 10;  // in flight for a block, to cover the memory's latency

// Ends a block's shared memory with rings that are as deep as its room allows, or as `wanted`.
void add_rings(ProductPlan &plan, int warps, int slot_bytes, int wanted, int room_bytes) {
  plan.shape.shared_bytes = ROUND_UP(plan.shape.shared_bytes, kLineBytes);
  int depth = std::clamp((room_bytes - plan.shape.shared_bytes) / (warps * slot_bytes), 0,
                         MIN(wanted, kDepthLimit));
  plan.layout.rings = {uint32_t(plan.shape.shared_bytes), uint32_t(slot_bytes),
                       uint32_t(depth * slot_bytes)};
  plan.shape.shared_bytes += warps * depth * slot_bytes;
}

void split_columns(ProductLayout &layout, const Packed &weights, int splits) {
  layout.splits = splits;
  layout.split_step = DIVIDE_UP(weights.stages() << 16, splits);
  layout.warp_to_team = DIVIDE_UP(1 << 16, splits);
}

// Lays out a block of `teams` with `splits` warps each, which takes `tiles`. Where nothing fits,
// the plan's `ring_bytes` is 0.
ProductPlan lay_out_stream(const Packed &weights, int tile_size, int tiles, int teams, int splits,
                           int room_bytes) {
  int warps = teams * splits;
  int rounds = DIVIDE_UP(tiles, teams);
  ProductPlan plan = {Method::kStream,
                      {{}, warps * kWarp},
                      {.tile_size = tile_size,
                       .teams = teams,
                       .warps = warps,
                       .input_bytes = stream_input_bytes(weights)}};
  split_columns(plan.layout, weights, splits);
  int partials = splits == 1 ? 0 : MIN(rounds, 2) * warps * stream_partials(tile_size);
  plan.shape.shared_bytes = tile_size * plan.layout.input_bytes + partials * sizeof(float4);

  // A stage of codes under 4 bits is too short to repay its copy and its wait, so a slot holds two.
  // Q3_K gains a quarter on an H200.
  plan.layout.pairs_stages =
      tile_size == 1 && weights.scheme.code_bits < 4 && weights.stages() >= 4 * splits;
  add_rings(plan, warps, slot_bytes(weights, 1 + plan.layout.pairs_stages),
            rounds * DIVIDE_UP(weights.stages(), splits) << weights.is_dense(), room_bytes);
  return plan;
}

// How the stream kernel's blocks share multiprocessors: two on each, in as many waves as it takes;
// one with all of its shared memory; or as a primary or a secondary kernel (product_plan.cuh).
struct Residency {
  enum { kWaves, kSole, kPrimary, kSecondary } kind;
  int warps;            // the most in a block
  int room_bytes;       // likewise
  int least_bytes = 0;  // which keep a second block of the same kernel away
};

// Chooses the teams and splits that leave the busiest warp the least to do, for a block's usual
// number of `tiles`. The layout must also hold `most_tiles`.
ProductPlan deal_tiles(const Packed &weights, int tile_size, int tiles, int most_tiles,
                       Residency residency) {
  // The cost of adding up a tile's splits, in stages. It is negative for dense weights, which split
  // finely so that more of them are fetched early.
  float round_cost = weights.is_dense() ? -0.01F : 0.8F;
  ProductPlan best = {};
  float least = INFINITY;
  for (int splits = 1; splits <= MIN(weights.stages(), residency.warps); splits++) {
    for (int teams = 1; teams <= MIN(tiles, residency.warps / splits); teams++) {
      ProductPlan plan =
          lay_out_stream(weights, tile_size, most_tiles, teams, splits, residency.room_bytes);
      float cost = DIVIDE_UP(tiles, teams) *
                   (DIVIDE_UP(weights.stages(), splits) + (splits > 1 ? round_cost : 0));
      if (!plan.layout.rings.ring_bytes || cost >= least || (splits > 1 && teams > kNamedBarriers))
        continue;
      best = plan;
      least = cost;
    }
  }
  return best;
}

void deal_blocks(ProductPlan &plan, int blocks, int input_tiles) {
  plan.shape.grid = dim3(blocks);
  plan.layout.input_tiles = input_tiles;
  plan.layout.shares = share_blocks(blocks, input_tiles);
}

// Whether few warps can widen packed weights as fast as memory brings them. Such products can be
// primary kernels up to a greater size, which gains Qwen3.6-27B in FP8 6% at one stream on an H200.
bool widens_easily(const Packed &weights, int tokens) {
  return weights.scheme.code_bits == 8 && tokens <= 2;
}

// Whether a product gains more from all of the card than from an early start. A primary kernel has
// too few warps for most packed weights.
bool is_long(const Card &card, const Packed &weights, Workload work, int input_tiles) {
  constexpr size_t kLongBytes = 1 << 20;  // for one multiprocessor
  constexpr size_t kLongUnits = 600;      // likewise
  size_t tiles = size_t(weights.tiles) * input_tiles;
  return tiles * weights.tile_bytes > kLongBytes * card.multiprocessors ||
         (!weights.is_dense() && !widens_easily(weights, work.tokens) && !work.route_tiles &&
          tiles * weights.units > kLongUnits * card.multiprocessors);
}

Residency choose_residency(const Card &card, const Packed &weights, Workload work, int input_tiles,
                           int needed_bytes) {
  int half_bytes = card.pair_bytes() / 2;
  if (needed_bytes > half_bytes) return {Residency::kSole, 32, card.shared_bytes};
  if (is_long(card, weights, work, input_tiles) || (work.tokens > 1 && input_tiles > 1) ||
      !card.hopper) {
    // Fewer warps get deeper rings, which read a head's 8-bit copy 4% faster on an H200.
    bool is_lean = card.hopper && !work.route_tiles && widens_easily(weights, work.tokens);
    return {Residency::kWaves, is_lean ? 12 : 16, half_bytes};
  }

  // A primary kernel's warps and a secondary kernel's must fit the registers together.
  int warps = weights.is_dense() ? 8 : 12;
  int spare_bytes = work.primary_spare_bytes;
  if (needed_bytes <= spare_bytes)
    return {Residency::kSecondary, warps, spare_bytes, spare_bytes / 2 + (3 << 10)};

  // 160 kB for a projection leave room for the kernel after it, which gains Gemma 4 11% of a step
  // on an H200. 118 kB for a bank are about the least that keep a second block of it off the
  // multiprocessor, and more gain nothing. They also suit a short packed projection of one token,
  // which gains Qwen3-8B in AWQ and Gemma 4 in FP8 1.6%.
  constexpr size_t kShortBytes = 224 << 10;  // for one multiprocessor
  bool is_short = !weights.is_dense() && work.tokens == 1 &&
                  size_t(weights.tiles) * weights.tile_bytes < kShortBytes * card.multiprocessors;
  int least_bytes = half_bytes + (3 << 10);
  if (!work.route_tiles) {
    return {Residency::kPrimary, warps, (is_short ? 118 : 160) << 10, least_bytes};
  }
  return {Residency::kPrimary, weights.is_dense() ? 8 : 20, 118 << 10, least_bytes};
}

// Blocks that come in waves are small enough to even out, and large enough to repay their start. On
// an H200, half the size costs Qwen3's experts 6% at 8 streams and 15% at 64, and twice the size
// 15% at 16.
int blocks_in_waves(const Card &card, const Packed &weights, Workload work, int input_tiles) {
  int block_kilobytes = work.route_tiles     ? (work.tokens <= kStreamInputs ? 1024 : 512)
                        : weights.is_dense() ? 384
                                             : 512;
  int tiles = std::bit_floor(std::clamp((block_kilobytes << 10) / weights.tile_bytes, 1U, 32U));
  return ROUND_UP(DIVIDE_UP(weights.tiles, tiles) * input_tiles, 2 * card.multiprocessors);
}

// In a pair, both products must have the same residency: the first sets `shared`, and the second
// takes it.
ProductPlan plan_stream(const Card &card, const Packed &weights, Workload work,
                        std::optional<Residency> *shared = nullptr) {
  int tile_size = MIN(work.tokens, work.route_tiles ? work.route_tile_size : kStreamInputs);
  auto needed_bytes = [&] {
    return int(tile_size * stream_input_bytes(weights)) + kLeastRingBytes;
  };
  while (!work.route_tiles && tile_size > 1 && needed_bytes() > card.shared_bytes) tile_size /= 2;
  int input_tiles = work.route_tiles ? work.route_tiles : DIVIDE_UP(work.tokens, tile_size);
  int likely_tiles = work.route_tiles ? work.likely_tiles : input_tiles;
  Residency residency = choose_residency(card, weights, work, input_tiles, needed_bytes());
  if (shared) residency = *(*shared = shared->value_or(residency));
  bool waves = residency.kind == Residency::kWaves;
  int blocks = waves ? blocks_in_waves(card, weights, work, likely_tiles) : card.multiprocessors;
  blocks = std::clamp(blocks, input_tiles, weights.tiles * input_tiles);

  int usual_tiles = DIVIDE_UP(weights.tiles, blocks / likely_tiles);
  int most_tiles = DIVIDE_UP(weights.tiles, blocks / input_tiles);
  ProductPlan plan = deal_tiles(weights, tile_size, usual_tiles, most_tiles, residency);
  // With shallower rings it may start beside the last secondary kernel.
  if (residency.kind == Residency::kPrimary && plan.layout.rings.ring_bytes > 0) {
    ProductPlan leaner =
        lay_out_stream(weights, tile_size, most_tiles, plan.layout.teams, plan.layout.splits,
                       MIN(residency.room_bytes, card.pair_bytes() - work.secondary_bytes));
    if (leaner.layout.rings.ring_bytes > 0) plan = leaner;
  }
  deal_blocks(plan, blocks, input_tiles);
  plan.layout.spreads = likely_tiles < input_tiles;
  Rings &rings = plan.layout.rings;
  rings.read_once = work.route_tiles || input_tiles == 1;
  plan.layout.early_bytes = waves || work.starts_late ? rings.slot_bytes : rings.ring_bytes;
  plan.shape.shared_bytes = MAX(plan.shape.shared_bytes, residency.least_bytes);
  if (residency.kind == Residency::kPrimary)
    plan.spare_bytes = card.pair_bytes() - plan.shape.shared_bytes;
  if (residency.kind == Residency::kSecondary) plan.secondary_bytes = plan.shape.shared_bytes;
  return plan;
}

int tiled_items(const Card &card, const Packed &weights, int tokens) {
  return DIVIDE_UP(weights.tiles, kItemTiles) * DIVIDE_UP(tokens, tiled_inputs(card.hopper));
}

ProductPlan plan_tiled(const Card &card, const Packed &weights, Workload work, int k_splits) {
  int input_tiles =
      work.route_tiles ? work.route_tiles : DIVIDE_UP(work.tokens, tiled_inputs(card.hopper));
  int items = DIVIDE_UP(weights.tiles, kItemTiles) * input_tiles * k_splits;
  ProductPlan plan = {Method::kTiled,
                      {dim3(MIN(items, card.multiprocessors)), kTiledThreads},
                      {.tile_size = tiled_inputs(card.hopper), .input_tiles = input_tiles}};
  split_columns(plan.layout, weights, k_splits);
  size_t input_bytes = size_t(work.tokens) * weights.columns * sizeof(bf16);
  plan.layout.rows_first =
      work.route_tiles || size_t{weights.tile_bytes} * weights.tiles <= input_bytes;

  // The inputs' ring takes what the weights' leave at a depth of two.
  uint32_t slot = slot_bytes(weights, kTilePair);
  int input_slot_bytes =
      tiled_inputs(card.hopper) * kUnitColumns * sizeof(bf16) + 2 * sizeof(Barrier);
  int spare_bytes = card.shared_bytes - 2 * kTiledWarps * slot;
  plan.layout.input_slots = MAX(2, spare_bytes / input_slot_bytes);
  plan.shape.shared_bytes = plan.layout.input_slots * input_slot_bytes;
  add_rings(plan, kTiledWarps, slot, kDepthLimit, card.shared_bytes);
  plan.layout.rings.read_once = input_tiles == 1;
  return plan;
}

// With `groups` warp groups that multiply. Where nothing fits, the plan's `ring_bytes` is 0.
ProductPlan lay_out_medium(const Packed &weights, int tile_size, int groups, int fetching_warps,
                           int room_bytes) {
  constexpr int kSwizzleBytes = 1024, kBarrierBytes = 2 * sizeof(Barrier);
  int warps = groups * kGroupWarps;
  uint32_t input_bytes =
      medium_input_bytes(tile_size, weights.is_dense() ? DenseCodec::kUnits : kStageUnits);
  uint32_t stage_bytes = slot_bytes(weights, 1) - kSlotHeadBytes;
  uint32_t most_shift = kLineBytes - std::gcd(stage_bytes, kLineBytes);
  uint32_t stride_bytes = ROUND_UP(stage_bytes + most_shift, kLineBytes);
  uint32_t slot = ROUND_UP(input_bytes + warps * stride_bytes, kSwizzleBytes);
  int slots = MIN(room_bytes / int(slot + kBarrierBytes), kDepthLimit);
  return {Method::kMedium,
          {{}, (warps + fetching_warps) * kWarp, slots * int(slot + kBarrierBytes)},
          {.rings = {input_bytes, slot, slots * slot},
           .tile_size = tile_size,
           .warps = warps,
           .input_slots = slots,
           .tile_stride_bytes = stride_bytes}};
}

int medium_tile_size(int inputs) {
  return std::clamp<int>(std::bit_ceil(unsigned(inputs)), kMediumInputs / 4, kMediumInputs);
}

ProductPlan plan_medium(const Card &card, const Packed &weights, Workload work) {
  constexpr int kLeastSlots = 3;
  constexpr int kMostCuts = 3;  // of an item: its first block awaits the others one by one
  int tile_size = medium_tile_size(work.route_tiles ? work.route_tile_size : work.tokens);
  int input_tiles = work.route_tiles ? work.route_tiles : DIVIDE_UP(work.tokens, tile_size);
  int likely_tiles = work.route_tiles ? work.likely_tiles : input_tiles;
  auto items = [&](int groups) {
    return likely_tiles * DIVIDE_UP(weights.tiles, groups * kGroupWarps);
  };
  auto lay_out = [&](int groups, int room_bytes) {
    return lay_out_medium(weights, tile_size, groups, kGroupWarps, room_bytes);
  };

  // Two blocks of half the size on each multiprocessor read a bank 7 to 14% faster on an H200.
  int half_bytes = card.pair_bytes() / 2, blocks = 2 * card.multiprocessors;
  int groups = kMediumGroupLimit / 2;
  ProductPlan plan = lay_out_medium(weights, tile_size, groups, 2, half_bytes);
  if (!work.route_tiles || plan.layout.input_slots < kLeastSlots) {
    blocks = card.multiprocessors;
    if (!weights.is_dense()) groups = kMediumGroupLimit;  // Widening needs the warps.
    while (groups > 1 && (10 * items(groups) * kMostCuts < 9 * blocks ||
                          lay_out(groups, card.shared_bytes).layout.input_slots < kLeastSlots)) {
      groups--;
    }
    plan = lay_out(groups, half_bytes);  // which lets the next kernel fetch beside it
    if (plan.layout.input_slots < kLeastSlots || is_long(card, weights, work, likely_tiles))
      plan = lay_out(groups, card.shared_bytes);
  }
  blocks = MIN(blocks, items(groups) * kMostCuts);
  if (!work.route_tiles && items(groups) < blocks) blocks -= blocks % items(groups);
  plan.shape.grid = dim3(blocks);
  plan.layout.input_tiles = input_tiles;
  plan.layout.rings.read_once = work.route_tiles || input_tiles == 1;
  return plan;
}

// For a plain matrix and few inputs. The stream kernel's blocks must each fetch all of the inputs
// first, which costs Gemma 4 3% at 8 streams on an H200. They also take whole tiles, so that with
// a few long ones much of the card idles, which costs Gemma 4 E4B 6% at one stream.
bool medium_is_faster(const Card &card, const Packed &weights, int tokens, size_t units) {
  constexpr size_t kManyInputBytes = 48 << 10, kLongBytes = 48 << 20, kHeadUnits = 1000000;
  bool has_many_inputs = weights.is_dense() && tokens > 2 && tokens <= kMediumDenseInputs &&
                         units < kHeadUnits &&
                         tokens * weights.columns * sizeof(bf16) > kManyInputBytes;
  bool has_few_tiles = !widens_easily(weights, tokens) &&
                       weights.tiles < 3 * card.multiprocessors &&
                       size_t(weights.tiles) * weights.tile_bytes > kLongBytes;
  return has_many_inputs || has_few_tiles;
}

// The stream kernel passes over the weights once for each 8 inputs, and starts sooner than the
// rest. Each limit lies between two sizes at which the faster kernel differed on an H200.
Method choose_method(const Card &card, const placed_matrix &whole, const Packed &weights,
                     Workload work) {
  constexpr int kLeastUnpackedTokens = 1024;
  constexpr size_t kUnpackedByteLimit = size_t{512} << 20;
  bool dense = weights.is_dense();
  size_t passed_unit_limit = !card.hopper ? 50000 : dense ? 12000 : 20000;
  size_t units = 0;
  for (const Segment &segment : whole.segments) {
    const Packed &part = segment.weights;
    units += size_t(part.tiles) * part.units * (part.is_dense() ? 2 : 1);
  }
  bool few = work.route_tiles
                 ? work.route_tile_size <= kStreamInputs
                 : work.tokens <= kStreamInputs || units * DIVIDE_UP(work.tokens, kStreamInputs) <=
                                                       passed_unit_limit * whole.segments.size();
  if (card.hopper && !work.route_tiles) few &= !medium_is_faster(card, weights, work.tokens, units);
  if (few && plan_stream(card, weights, work).layout.rings.ring_bytes > 0) return Method::kStream;
  bool fills_card = 2 * tiled_items(card, weights, work.tokens) > card.multiprocessors;
  bool medium = work.route_tiles ? work.route_tile_size <= kMediumInputs
                : dense          ? work.tokens <= kMediumDenseInputs
                                 : work.tokens <= (fills_card ? 1 : 4) * kMediumInputs;
  if (card.hopper && medium) return Method::kMedium;
  bool unpacks =
      work.unpacks && work.tokens >= kLeastUnpackedTokens &&
      size_t(weights.tiles) * weights.units * DenseCodec::kUnitBytes <= kUnpackedByteLimit;
  return !work.route_tiles && (dense || unpacks) ? Method::kBlas : Method::kTiled;
}

bool may_pair(const Card &card, const placed_matrix &whole, const Packed &weights, Workload work) {
  return !weights.order && choose_method(card, whole, weights, work) == Method::kStream;
}

// Empty unless a matrix's two segments make a pair.
std::vector<ProductPlan> plan_segment_pair(const Card &card, const placed_matrix &weights,
                                           Workload work) {
  if (weights.segments.size() != 2 || work.route_tiles) return {};
  const Segment &first = weights.segments[0], &second = weights.segments[1];
  if (!second.kernels->is_second || !pair_kernel_for(first, second) ||
      !may_pair(card, weights, first.weights, work) ||
      !may_pair(card, weights, second.weights, work)) {
    return {};
  }
  return plan_pair(card, {first.weights, work}, {second.weights, work});
}

Product product_of(const Card &card, const linear_op &op) {
  return {op.matrix->placed->segments[0].weights, workload_of(card, op)};
}

}  // namespace

std::vector<ProductPlan> plan_pair(const Card &card, const Product &first, const Product &second) {
  double share = second.bytes() / (first.bytes() + second.bytes());
  int seconds = std::clamp<int>(ceil(card.multiprocessors * share), 1, card.multiprocessors - 1);
  std::optional<Residency> residency;
  std::vector<ProductPlan> plans;
  for (const Product &own : {first, second}) {
    Card part = card;
    part.multiprocessors = plans.empty() ? card.multiprocessors - seconds : seconds;
    plans.push_back(plan_stream(part, own.weights, own.work, &residency));
    plans.back().method = Method::kPair;
    if (plans.back().layout.rings.ring_bytes == 0) return {};
  }
  return plans;
}

std::pair<const linear_op *, const linear_op *> order_pair(const Card &card, const linear_op &one,
                                                           const linear_op &other) {
  bool in_order = product_of(card, one).bytes() >= product_of(card, other).bytes();
  return in_order ? std::pair(&one, &other) : std::pair(&other, &one);
}

// A bank pairs only with a smaller plain product. A larger one is better off with all of the card
// to fetch into while the routes are chosen: pairs would cost Gemma 4 5% on an H200.
bool pairs_products(const Card &card, const linear_op &one, const linear_op &other) {
  auto [first, second] = order_pair(card, one, other);
  if (!card.hopper || one.routes.routing || second->routes.routing) return false;
  for (const linear_op *op : {first, second}) {
    const placed_matrix &weights = *op->matrix->placed;
    if (weights.segments.size() > 1 || op->rows > (op->routes.routing ? 1 : kStreamInputs) ||
        !may_pair(card, weights, weights.segments[0].weights, workload_of(card, *op))) {
      return false;
    }
  }
  return pair_kernel_for(first->matrix->placed->segments[0], second->matrix->placed->segments[0]) &&
         !plan_pair(card, product_of(card, *first), product_of(card, *second)).empty();
}

uint32_t slot_bytes(const Packed &weights, int tiles) {
  return kSlotHeadBytes + tiles * (weights.is_dense() ? DenseCodec::kUnits * DenseCodec::kUnitBytes
                                                      : weights.stage_bytes());
}

double likely_experts(int tokens, const routing_spec &routing) {
  int held = routing.held.count ? routing.held.count : routing.experts;
  return held * (1 - pow(1 - double(routing.top_k) / routing.experts, tokens));
}

// An expert with more routes than a tile holds is read again for each further tile, from L2. Real
// routing is uneven, so the medium kernel's tiles hold several times the mean.
Workload routed_workload(const Card &card, int tokens, const routing_spec &routing) {
  constexpr int kFewMeanRoutes = 9, kMediumMeanRoutes = 48;
  constexpr int kLeastMediumRoutes = 32;  // fewer gain more from the stream kernel's early start
  int experts = routing.experts;
  int routes = tokens * routing.top_k;
  bool few = tokens <= kStreamInputs || routes <= kFewMeanRoutes * experts;
  int size = few ? kStreamInputs : tiled_inputs(card.hopper);
  bool repays = !few || (tokens > 1 && routes >= kLeastMediumRoutes && !routing.integer_experts);
  if (card.hopper && repays && routes <= kMediumMeanRoutes * experts) {
    size = medium_tile_size(MIN(tokens, 8 + 2 * routes / experts));
  }
  int held = routing.held.count ? routing.held.count : experts;
  int most = tokens == 1 ? routes : MIN(routes, routes / size + held);
  int likely = MAX(ceil(likely_experts(tokens, routing)), DIVIDE_UP(routes * held / experts, size));
  bool spreads = 8 * likely <= 7 * most;  // Reading how many are filled delays each block.
  return {tokens, most, size, spreads ? likely : most};
}

Workload workload_of(const Card &card, const linear_op &op) {
  if (op.routes.routing) return routed_workload(card, op.rows, *op.routes.routing);
  return {.tokens = op.rows, .unpacks = !op.adds && may_unpack(card, *op.matrix)};
}

int plan_k_splits(const Card &card, const placed_matrix &weights, Workload work) {
  const Segment &last = weights.segments.back();
  if (work.route_tiles || (last.first_row + last.weights.rows) % 4) return 1;
  int items = 0;
  for (const Segment &segment : weights.segments) {
    if (choose_method(card, weights, segment.weights, work) != Method::kTiled) return 1;
    items += tiled_items(card, segment.weights, work.tokens);
  }
  int stages = weights.segments[0].weights.stages();
  int most = std::clamp(card.multiprocessors / items, 1, MIN(stages, kSplitKLimit));
  return DIVIDE_UP(stages, DIVIDE_UP(stages, most));
}

size_t split_k_sums_limit(const Card &card) {
  return size_t(card.multiprocessors) * kItemTiles * kTileRows * tiled_inputs(card.hopper);
}

size_t medium_partials_limit(const Card &card) {
  return card.hopper * size_t(card.multiprocessors) * kMediumGroupLimit * kWarpGroup *
         kMediumInputs / 8;
}

std::vector<ProductPlan> plan_product(const Card &card, const placed_matrix &weights, Workload work,
                                      int k_splits) {
  std::vector<ProductPlan> plans = plan_segment_pair(card, weights, work);
  if (!plans.empty()) return plans;
  for (const Segment &segment : weights.segments) {
    Method method = choose_method(card, weights, segment.weights, work);
    plans.push_back(method == Method::kStream   ? plan_stream(card, segment.weights, work)
                    : method == Method::kMedium ? plan_medium(card, segment.weights, work)
                    : method == Method::kTiled  ? plan_tiled(card, segment.weights, work, k_splits)
                                                : ProductPlan{Method::kBlas});
    work.primary_spare_bytes = plans.back().spare_bytes;
  }
  return plans;
}

ProductPlan plan_listed(const Card &card, const Packed &weights, int tokens) {
  constexpr int kTeams = 2;  // The second saves top-p 25 us a step on an H200, and more nothing.
  ProductLayout whole = plan_stream(card, weights, {tokens}).layout;
  ProductPlan plan = {};
  for (int teams = MIN(kTeams, 32 / whole.splits); teams > 0 && !plan.layout.rings.ring_bytes;
       teams--)
    plan =
        lay_out_stream(weights, whole.tile_size, 2 * teams, teams, whole.splits, card.shared_bytes);
  deal_blocks(plan, card.multiprocessors * whole.input_tiles, whole.input_tiles);
  return plan;
}

ProductAbilities product_abilities(const Card &card, const linear_op &op) {
  const placed_matrix &weights = *op.matrix->placed;
  Workload work = workload_of(card, op);
  // A product must wait if it uses a buffer that all products share: for reordered inputs, or for
  // sums that a kernel of its own gates.
  ProductAbilities can = {.skip_wait =
                              weights.segments.size() == 1 || op.matrix->gate.kind == GATE_NONE};
  for (const Segment &segment : weights.segments) {
    Method method = choose_method(card, weights, segment.weights, work);
    can.skip_wait &= method == Method::kStream && !segment.weights.order;
    can.trigger_late |= method == Method::kStream;
    can.always_late |= method == Method::kMedium || method == Method::kTiled;
  }
  return can;
}
