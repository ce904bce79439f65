// Decode attention for sequences that each bring the same few rows, as when drafts are verified.
// A block reads its keys once for 16 queries. `prefill_rope` has rotated and stored the rows.
#include "cuda/attention/decode_block.cuh"
#include "cuda/attention/prefill.cuh"

namespace {

constexpr int kSets = 2;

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

template <class Shape>
__global__ __launch_bounds__(kDecodeThreads) void decode_rows_kernel(
    const __grid_constant__ DecodeArguments in) {
  run_decode_block<Shape>(in);
}

}  // namespace

// If a KV head has more queries than a block takes, further blocks read its keys again from L2.
// Once the card is full, that costs more than prefill attention does.
bool attend_decode_rows(Planner &planner, const PrefillArguments &blocks, uint4 *partials) {
  int count = blocks.query_block_count, rows = blocks.longest_query_block;
  int passes = DIVIDE_UP(rows * blocks.group, 8 * kSets);
  if (rows > DECODE_ROW_LIMIT || count * rows != blocks.token_count ||
      (passes > 1 && count * passes * blocks.kv_heads > planner.multiprocessors)) {
    return false;
  }
  DecodeArguments in = {blocks, count, rows, blocks.first_token, partials, blocks.queries};
  with_cache_shape(in, [&]<int kSize, class Item> {
    using Shape = RowsBlock<kSize, Item>;
    launch_decode<Shape>(planner, decode_rows_kernel<Shape>, in);
  });
  return true;
}
