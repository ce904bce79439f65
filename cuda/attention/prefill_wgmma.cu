// Attention for query blocks with `wgmma`, after FlashAttention-3 (Shah and others, 2024).
//
// Blocks are persistent, and work through work tiles. A block's first warp group is the producer
// (prefill_producer.cuh), and the others take 64 rows each. The exponentials would leave the tensor
// cores idle, so a group takes one tile's softmax while its product with the last tile's values
// runs, and groups take turns to start their products.
//
// At a head size of 512 a group has registers for only half of the columns. So two blocks of a
// cluster take half each, and add up their scores. On an H200 that takes 27% less time than two
// groups that each score all columns.
#include "cuda/attention/prefill_producer.cuh"

// Vision towers have heads of 72. They are laid out as 128 columns, but only 80 are multiplied.
constexpr int kNarrowColumns = 80;

// Where a warp gets the partial scores of its twin, the same warp of the cluster's other block.
template <int kTiles>
struct ScoreExchange {
  float4 received[kTiles][kWarp];
  Barrier landed;
  Barrier sent_read;  // by the twin, which may then be sent more

  __device__ void init() {
    landed.init(1);
    sent_read.init(1);
  }

  __device__ static uint32_t in_twin(const void *own_shared) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(own_shared)), "r"(~blockIdx.x % 2));
    return address;
  }

  __device__ void send(const float (&scores)[kTiles][4], uint32_t parity) {
    if (lane_index() == 0) landed.arrive_expecting(sizeof received);
    sent_read.await(parity ^ 1);
    uint32_t to = in_twin(&received[0][lane_index()]), counted = in_twin(&landed);
#pragma unroll
    for (int i = 0; i < kTiles; i++) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], "
          "{%2, %3, %4, %5}, [%1];" ::"r"(to + i * uint32_t{sizeof received[0]}),
          "r"(counted), "f"(scores[i][0]), "f"(scores[i][1]), "f"(scores[i][2]), "f"(scores[i][3])
          : "memory");
    }
  }

  __device__ void add_received(float (&scores)[kTiles][4], uint32_t parity) {
    landed.await(parity);
#pragma unroll
    for (int i = 0; i < kTiles; i++) {
      float4 part = received[i][lane_index()];
      scores[i][0] += part.x, scores[i][1] += part.y;
      scores[i][2] += part.z, scores[i][3] += part.w;
    }
    pin(scores);
    __syncwarp();
    if (lane_index() != 0) return;
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_twin(&sent_read))
                 : "memory");
  }
};

// Each of kClusterBlocks blocks holds kSize columns, and multiplies kUsed of them.
template <int kSize, class Item, int kUsed = kSize, int kClusterBlocks = 1>
struct WarpGroups {
  static constexpr int kBlocks = kClusterBlocks;
  static constexpr int kPadded = kBlocks * kSize;

  // Narrow heads spend more on exponentials. A third group gains a tower 13% on an H200.
  static constexpr int kGroups = kUsed <= kNarrowColumns && sizeof(Item) == sizeof(bf16) ? 3 : 2;
  static constexpr int kThreads = (1 + kGroups) * kWarpGroup;
  static constexpr int kRows = 64 * kGroups;
  static constexpr int kKeys = kUsed < kSize ? 64 : MIN(128, 16384 / kSize);
  static constexpr int kWidth = MIN(kUsed, 128);  // of one product with the values

  using Exchange = ScoreExchange<kKeys / 8>;
  static constexpr int kExchanges = kBlocks > 1 ? 4 * kGroups : 0;
  using Shared =
      Producer<kSize, Item, kRows, kKeys, kBlocks, (226 << 10) - kExchanges * sizeof(Exchange)>;
  static constexpr int kExchangesOffset = ROUND_UP(sizeof(Shared), 128);
  static constexpr int kSharedBytes = kExchangesOffset + kExchanges * sizeof(Exchange);
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : Shared::kWidens ? 72 : 40;
  static constexpr int kRegisters = kGroups == 3 ? 160 : (504 - kProducerRegisters) / 2;

  const ProducerArguments &in;
  Shared &shared;
  Exchange &exchange;
  int group;
  uint32_t exchange_parity = 0;
  RingPlace key_place = {0};
  RingPlace value_place = {1};

  float scores[kKeys / 8][4];
  uint32_t weights[kKeys / 16][4];
  float values[kUsed / 8][4];

  __device__ void await_turn() const {
    sync_threads(1 + group, 2 * kWarpGroup);
  }
  __device__ void pass_turn() const {
    arrive_threads(group + 1 < kGroups ? 2 + group : 1, 2 * kWarpGroup);
  }

  __device__ static void release(Barrier &read) {
    if (lane_index() == 0) read.arrive();
  }
  __device__ void release(RingPlace &place) const {
    release(shared.read[place.slot]);
    place.advance(Shared::kSlots, 2);
  }

  __device__ void await_keys() const {
    shared.landed[key_place.slot].await(key_place.parity);
  }

  __device__ void start_scores() {
    constexpr int kStepsAcross = kPanelColumns / 16;
    uint64_t queries = describe_swizzled(shared.queries[0].row(group * 64));
    uint64_t keys = describe_swizzled(shared.ring[key_place.slot]);
    begin_products();
#pragma unroll
    for (int step = 0; step < kUsed / 16; step++) {
      int panel = step / kStepsAcross, across = 2 * (step % kStepsAcross);
      wgmma_shared<kKeys>(scores, queries + panel * sizeof shared.queries[0] / 16 + across,
                          keys + panel * sizeof shared.ring[0][0] / 16 + across, step > 0);
    }
    close_products();
  }

  __device__ void start_values() {
    constexpr int kPanelBytes = sizeof shared.ring[0][0];
    uint64_t cached = describe_swizzled(&shared.ring[value_place.slot][0], kPanelBytes);
    shared.landed[value_place.slot].await(value_place.parity);
    pin(values);
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeys / 16 * kUsed / kWidth; i++) {
      int step = i / (kUsed / kWidth), column = i % (kUsed / kWidth) * kWidth;
      int offset_bytes = column / kPanelColumns * kPanelBytes + step * 16 * 128;
      wgmma<kWidth, 1>(reinterpret_cast<float (&)[kWidth / 8][4]>(values[column / 8]),
                       weights[step], cached + offset_bytes / 16);
    }
    close_products();
  }

  template <int kStillOpen>
  __device__ void finish_scores(LaneRows &rows, const WorkTile &work, int first_key) {
    await_products<kStillOpen>();
    pin(scores);
    release(key_place);
    bool is_last = first_key + kKeys > work.last_position;
    if (is_last) release(shared.queries_read);
    if (kBlocks > 1) {
      exchange.send(scores, exchange_parity);
      exchange.add_received(scores, exchange_parity);
      exchange_parity ^= 1;
    }
    rows.weigh(in, work, first_key, scores);
    // No weight is negative, so the second test never holds. It only keeps ptxas from moving the
    // softmax after the wait for the values' product.
    if (!is_last || rows.softmax[0].weight + rows.softmax[1].weight < 0) await_keys();
  }

  __device__ void finish_values() {
    await_products<0>();
    pin(values);
    release(value_place);
  }

  __device__ void attend(const WorkTile &work) {
    int warp = threadIdx.x / kWarp % 4;
    int first_key = Shared::start_of(work);
    await_keys();
    start_scores();
    LaneRows rows(in, work, group * 64 + warp * 16, true);
    finish_scores<0>(rows, work, first_key);
    pack_weights(weights, scores);
    memset(values, 0, sizeof values);
    while ((first_key += kKeys) <= work.last_position) {
      await_turn();
      start_scores();
      start_values();
      pass_turn();
      finish_scores<1>(rows, work, first_key);
      finish_values();
      pack_weights(weights, scores);
      rows.rescale(values);
    }
    start_values();
    finish_values();
    rows.store(in, Shared::first_column(), values);
  }

  __device__ void run() {
    if (group == kGroups - 1) pass_turn();
    for (uint32_t parity = 0;; parity ^= 1) {
      shared.queries_landed.await(parity);
      WorkTile work = shared.latest;
      if (work.rows == 0) break;
      attend(work);
    }
    // A block must outlast the last write to its shared memory.
    if (kBlocks > 1) exchange.sent_read.await(exchange_parity ^ 1);
  }
};

namespace {

template <class Shape>
__global__ __launch_bounds__(Shape::kThreads, 1) void warpgroups_kernel(
    const __grid_constant__ ProducerArguments in) {
  if constexpr (kHopper) {
    extern __shared__ __align__(1024) uint4 shared_memory[];
    auto &shared = *reinterpret_cast<typename Shape::Shared *>(shared_memory);
    auto *exchanges = reinterpret_cast<typename Shape::Exchange *>(
        shared_memory + Shape::kExchangesOffset / sizeof(uint4));
    let_next_kernel_start();
    if (threadIdx.x == 0) shared.init(4 * Shape::kGroups);
    if (int(threadIdx.x) < Shape::kExchanges) exchanges[threadIdx.x].init();
    Shape::kBlocks > 1 ? sync_cluster() : __syncthreads();
    await_inputs();
    int group = __shfl_sync(kAllLanes, threadIdx.x / kWarpGroup, 0);  // known to be uniform
    if (group == 0) {
      shrink_registers<Shape::kProducerRegisters>();
      shared.run(in);
    } else {
      grow_registers<Shape::kRegisters>();
      Shape{in, shared, exchanges[threadIdx.x / kWarp - 4], group - 1}.run();
    }
  }
}

// Describes BF16 [blocks][rows][columns] to TMA, for panels of `box_rows`. It swizzles
// them unless they already are.
CUtensorMap map_of(Planner &planner, void *numbers, size_t blocks, size_t rows, size_t columns,
                   uint32_t box_rows, bool swizzled) {
  return planner.tensor_map(numbers, {{columns, rows, blocks},
                                      {columns * sizeof(bf16), rows * columns * sizeof(bf16)},
                                      {kPanelColumns, box_rows, 1},
                                      swizzled});
}

template <class Shape>
bool launch_warpgroups(Planner &planner, const PrefillArguments &query_blocks) {
  // With fewer work tiles, splitting the contexts gains more than `wgmma` does.
  int clusters = planner.multiprocessors / Shape::kBlocks;
  if (3 * query_blocks.full_work_tiles(Shape::kRows) < clusters) return false;
  ProducerArguments in = {query_blocks};
  in.work_tile_count = in.cut(Shape::kRows);
  in.query_map = map_of(planner, in.queries, in.kv_heads, in.token_count * in.group, in.head_size,
                        Shape::kRows, false);
  if (!in.fp8_cache) {
    in.cache_map = map_of(planner, in.cache, INT32_MAX, PAGE_TOKENS, in.head_size, PAGE_TOKENS,
                          in.head_size == Shape::kPadded);
  }
  planner.launch(warpgroups_kernel<Shape>,
                 {MIN(in.work_tile_count, clusters) * Shape::kBlocks, Shape::kThreads,
                  Shape::kSharedBytes, false, Shape::kBlocks},
                 in);
  return true;
}

}  // namespace

bool prefill_with_wgmma(Planner &planner, const PrefillArguments &query_blocks) {
  bool launched = false;
  if (!planner.hopper) return false;
  int size = query_blocks.head_size;
  if (size > 64 && size <= kNarrowColumns && !query_blocks.fp8_cache)
    return launch_warpgroups<WarpGroups<128, bf16, kNarrowColumns>>(planner, query_blocks);
  with_cache_shape(query_blocks, [&]<int kSize, class Item> {
    constexpr int kOwn = MIN(kSize, 256);
    launched = launch_warpgroups<WarpGroups<kOwn, Item, kOwn, kSize / kOwn>>(planner, query_blocks);
  });
  return launched;
}
