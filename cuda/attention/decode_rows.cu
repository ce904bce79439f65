// Decode attention for sequences that each bring the same few rows, as when drafts are verified.
// A block reads its keys once for 16 queries. `prefill_rope` has rotated and stored the rows.
#include <utility>

#include "cuda/attention/decode_block.cuh"
#include "cuda/attention/prefill.cuh"
#include "cuda/attention/rope.cuh"

namespace {

constexpr int kSets = 2;

// As `publish_shared`, for what the block's later copies read from the cache.
__device__ inline void publish_global() {
  if constexpr (kHopper) asm volatile("fence.proxy.async.global;" ::: "memory");
}

template <int kSize, class Item>
struct RowsBlock : DecodeBlock<kSize, Item, kSets> {
  using Block = DecodeBlock<kSize, Item, kSets>;
  using Block::in, Block::shared, Block::split, Block::lane, Block::kv_head, Block::ring,
      Block::first_query;

  int first_position = this->position - (in.rows - 1);

  __device__ void fetch_queries() {
    const bf16 *from =
        in.queries +
        ((size_t(kv_head) * in.count + split.sequence) * in.rows * in.group + first_query) *
            in.head_size;
    for (int i = threadIdx.x; i < Block::kQueries * kSize / 8; i += kDecodeThreads) {
      int query = i / (kSize / 8), chunk = i % (kSize / 8);
      copy_async(shared.queries.at(query, chunk), from + query * in.head_size + 8 * chunk,
                 query < this->query_count && 8 * chunk < in.head_size);
    }
    close_copy_group();
  }

  __device__ void run() {
    // For each of the lane's queries, how far it is past the first key of the latest stage.
    int distances[kSets][2];
#pragma unroll
    for (int set = 0; set < kSets; set++) {
      int own = first_query + 8 * set;
      if (split.index == 0)
        this->softmax[set].add_sink(in, kv_head * in.group + (own + lane / 4) % in.group);
      for (int i : {0, 1}) {
        int row = in.sees_block ? in.rows - 1 : (own + 2 * (lane % 4) + i) / in.group;
        distances[set][i] = first_position + row - (ring.end - 1 - ring.last_key);
      }
    }
    ring.prepare();
    bool has_new_keys = ring.end > first_position;
    if (!has_new_keys) ring.fill();
    await_inputs();
    fetch_queries();
    if (has_new_keys) ring.fill();
    await_copy_groups<0>();
    __syncthreads();
    this->load_queries();
    this->attend([&](int set, int i, int key, int stage) {
      unsigned distance =
          distances[set][i] + stage * Block::kKeys - key;  // Later keys wrap around.
      return distance < unsigned(in.window);
    });
    this->finish([&](unsigned query) {
      unsigned row = (first_query + query) / in.group, head = first_query + query - row * in.group;
      size_t token = in.first_row + split.sequence * in.rows + row;
      return in.output + (token * in.heads + kv_head * in.group + head) * in.head_size;
    });
  }
};

template <int kSize, class Item>
struct FusedRowsBlock : DecodeBlock<kSize, Item, kSets> {
  using Block = DecodeBlock<kSize, Item, kSets>;
  using Block::in, Block::shared, Block::split, Block::lane, Block::kv_head, Block::ring,
      Block::first_query, Block::query_count, Block::kKeys;
  using HeadRope = Rope<kSize>;
  static constexpr int kTeams = kDecodeThreads / HeadRope::kTeam;
  static constexpr int kAtOnce = kSize == 64 ? 2 : 4 / HeadRope::kQuads;  // turns of a team

  int first_position = this->position - (in.rows - 1);
  int first_token = in.first_row + split.sequence * in.rows;

  // The block's turns are its queries, and in split 0 each row's key and value.
  int turn_count = query_count + (split.index == 0 && in.stored_heads ? 2 * in.rows : 0);

  struct Turn {
    HeadRope rotation;
    int number;
    int position;
    int page;  // of a key or a value
    HeadRope::Head head;
  };

  // Where a key or a value would first lie in an endless ring.
  __device__ int slot_of(int position, bool is_value) const {
    return 2 * (ring.stages - 1 - unsigned(position - ring.begin) / kKeys) + is_value;
  }

  __device__ Turn prepare_turn(int number) const {
    int query = first_query + number, stored = number - query_count;
    int row = min(stored < 0 ? query / in.group : stored / 2, in.rows - 1);
    int head = stored < 0 ? kv_head * in.group + query - row * in.group
                          : in.heads + stored % 2 * in.kv_heads + kv_head;
    int position = first_position + row;
    Turn turn = {{in, first_token + row, position},
                 number,
                 position,
                 __ldg(ring.table + unsigned(position) / PAGE_TOKENS)};
    turn.rotation.choose(turn.head, number < turn_count ? head : INT32_MAX);
    return turn;
  }

  // A key or a value goes to the cache, and also replaces what the ring has fetched in its place.
  __device__ void finish_turn(const Turn &turn) const {
    bool is_query = turn.number < query_count, is_value = turn.rotation.is_value(turn.head);
    unsigned key = turn.position - ring.begin;
    int slot = slot_of(turn.position, is_value);
    bool is_fetched = !is_query && turn.number < turn_count && slot < in.slots;
    Item *cached = in.template cached<Item>(in.half_of(turn.page, kv_head, is_value),
                                            unsigned(turn.position) % PAGE_TOKENS);
    float factor = turn.rotation.factor_of(turn.head);
    if (is_fetched) ring.landed[slot].await(0);
    turn.rotation.finish(turn.head, factor, [&](unsigned column, const float (&quad)[4]) {
      if (is_query) {
        return store_quad(reinterpret_cast<bf16 *>(shared.queries.row(turn.number)),
                          turn.number % 8, column, quad);
      }
      store_quad(cached, cache_swizzle_at<kSize, Item>(in, turn.position), column, quad);
      if (!is_fetched) return;
      store_quad(reinterpret_cast<Item *>(ring.halves[slot].row(key % kKeys)),
                 swizzle_at<kSize, Item>(turn.position), column, quad);
    });
    __syncwarp();
  }

  // The ring fills, and the first turns are prepared, before the block waits for the projections.
  template <size_t... kIndices>
  __device__ void rotate(std::index_sequence<kIndices...>) {
#pragma unroll 1
    for (int first = 0; first < turn_count; first += kAtOnce * kTeams) {
      Turn turns[] = {prepare_turn(first + kIndices * kTeams + threadIdx.x / HeadRope::kTeam)...};
      if (first == 0) ring.fill(), await_inputs();
#pragma unroll
      for (Turn &turn : turns) turn.rotation.load(turn.head);
#pragma unroll
      for (const Turn &turn : turns) finish_turn(turn);
    }
    if (2 * ring.stages > in.slots) publish_shared();  // Copies will overwrite them.
    if (turn_count > query_count && slot_of(first_position, true) >= in.slots) publish_global();
    __syncthreads();
  }

  __device__ void run() {
    ring.prepare();
    for (int i = threadIdx.x; i < Block::kQueries * kSize / 8; i += kDecodeThreads)
      shared.queries.chunks[i] = {};

    // For each of the lane's queries, how far it is past the first key of the latest stage.
    int distances[kSets][2];
#pragma unroll
    for (int set = 0; set < kSets; set++) {
      int own = first_query + 8 * set;
      if (split.index == 0)
        this->softmax[set].add_sink(in, kv_head * in.group + (own + lane / 4) % in.group);
      for (int i : {0, 1}) {
        int row = in.sees_block ? in.rows - 1 : (own + 2 * (lane % 4) + i) / in.group;
        distances[set][i] = first_position + row - (ring.end - 1 - ring.last_key);
      }
    }
    rotate(std::make_index_sequence<kAtOnce>());
    this->load_queries();
    this->attend([&](int set, int i, int key, int stage) {
      unsigned distance = distances[set][i] + stage * kKeys - key;  // Later keys wrap around.
      return distance < unsigned(in.window);
    });
    this->finish([&](unsigned query) {
      unsigned row = (first_query + query) / in.group, head = first_query + query - row * in.group;
      return in.output +
             (size_t(first_token + row) * in.heads + kv_head * in.group + head) * in.head_size;
    });
  }
};

template <class Shape>
__global__ __launch_bounds__(kDecodeThreads, 2) void decode_rows_kernel(
    const __grid_constant__ DecodeArguments in) {
  run_decode_block<Shape>(in);
}

}  // namespace

// A KV head with more queries than a block takes is read again from L2 for the others. That costs
// more than prefill attention does once the card is full.
bool attend_decode_rows(Planner &planner, const PrefillArguments &blocks, uint4 *partials) {
  int count = blocks.query_block_count, rows = blocks.longest_query_block;
  int passes = DIVIDE_UP(rows * blocks.group, 8 * kSets);
  if (rows > DECODE_ROW_LIMIT || count * rows != blocks.token_count ||
      (passes > 1 &&
       count * passes * blocks.kv_heads > knob("X_PASSES", 1) * planner.multiprocessors)) {
    return false;
  }
  DecodeArguments in = {blocks, count, rows, blocks.first_token, partials, blocks.queries};
  with_cache_shape(in, [&]<int kSize, class Item> {
    if (knob("X_ROWS", 0)) {
      using Fused = FusedRowsBlock<kSize, Item>;
      return launch_decode<Fused>(planner, decode_rows_kernel<Fused>, in);
    }
    prefill_rope(planner, blocks);
    using Shape = RowsBlock<kSize, Item>;
    launch_decode<Shape>(planner, decode_rows_kernel<Shape>, in);
  });
  return true;
}
