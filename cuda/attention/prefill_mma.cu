// Attention for query blocks with `mma`: on cards without `wgmma`, and where query blocks have too
// few rows to fill the card, so that contexts must be split.
//
// A block takes one work tile, and one split of the pages that its rows see. Keys and values pass
// through a ring in shared memory, half a page at a time.
//
//                     head size, padded to kSize
//                 +-------------+-------------+
//        16 rows  |   warp 0    |   warp 1    |     Warps side by side each multiply their own
//                 +-------------+-------------+     columns, and add up their partial scores
//        16 rows  |   warp 2    |   warp 3    |     through shared memory.
//                 +-------------+-------------+
#include "cuda/attention/cache.cuh"
#include "cuda/attention/prefill.cuh"

namespace {

constexpr int kRows = 64;
constexpr int kSplitLimit = 64;
constexpr int kMergeColumns = 16;
constexpr int kMergeWarps = 4;

struct WarpArguments : PrefillArguments, SplitBuffers {
  int splits;
};

template <int kSize, class Item>
struct Warps {
  static constexpr int kColumnWarps = DIVIDE_UP(kSize, 256);  // Registers hold no more.
  static constexpr int kThreads = kRows / 16 * kColumnWarps * kWarp;
  static constexpr int kSlots = kSize < 512 ? 4 : 2;
  static constexpr int kSteps = kSize / kColumnWarps / 16;  // of a warp's columns
  static constexpr int kTiles = PAGE_TOKENS / 16;

  using Half = Slab<kSize, Item, PAGE_TOKENS>;
  struct Shared {
    Half ring[kSlots];
    float scores[kColumnWarps > 1 ? 8 * kTiles : 1][kThreads];
  };

  const WarpArguments &in;
  Shared &shared;
  const WorkTile &work;
  int lane = lane_index();
  int warp = threadIdx.x / kWarp;
  int first_step = warp % kColumnWarps * kSteps;
  unsigned origin = Half::origin(0, first_step);
  int first_row = warp / kColumnWarps * 16;
  LaneRows rows{in, work, first_row, blockIdx.y == 0};

  int end_page = work.last_position / PAGE_TOKENS + 1;
  int split_pages = DIVIDE_UP(end_page - work.first_key / PAGE_TOKENS, in.splits);
  int first_page = work.first_key / PAGE_TOKENS + blockIdx.y * split_pages;
  int page_count = min(split_pages, end_page - first_page);

  uint32_t queries[kSteps][4];
  float scores[2 * kTiles][4];
  float values[2 * kSteps][4] = {};

  __device__ int first_key_of(int half) const {
    return (first_page + half / 2) * PAGE_TOKENS;
  }

  // Half 2i is the keys of the split's page i, and half 2i + 1 its values.
  __device__ void fetch(int half) const {
    if (half < 2 * page_count) {
      int page = in.page_at(*work.token, first_key_of(half));
      const Item *from = in.cached<Item>(in.half_of(page, work.kv_head, half % 2));
      shared.ring[half % kSlots].template fetch<kThreads, PAGE_TOKENS>(
          0, in.head_size, PAGE_TOKENS, 0, [&](int) { return from; });
    }
    close_copy_group();
  }

  __device__ int column_of(int tile) const {
    return 16 * first_step + 8 * tile + 2 * (lane % 4);
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; i++) {
      int row = work.query_row + first_row + lane / 4 + 8 * (i % 2);
      const bf16 *from = in.query(work.kv_head, row) + column_of(i / 2);
      bool real = rows.indices[i % 2] >= 0 && column_of(i / 2) < in.head_size;
      queries[i / 4][i % 4] = real ? *reinterpret_cast<const uint32_t *>(from) : 0;
    }
  }

  __device__ void multiply_keys(int half) {
    memset(scores, 0, sizeof scores);
#pragma unroll
    for (int i = 0; i < kSteps * kTiles; i++) {
      int step = i / kTiles, tile = i % kTiles;
      uint32_t keys[4];
      shared.ring[half % kSlots].template load<false>(keys, origin, tile, step);
      mma(scores[2 * tile], queries[step], keys[0], keys[2]);
      mma(scores[2 * tile + 1], queries[step], keys[1], keys[3]);
    }
  }

  // A barrier, across which warps side by side add up their scores.
  __device__ void share_scores() {
    if constexpr (kColumnWarps > 1) {
#pragma unroll
      for (int i = 0; i < 8 * kTiles; i++) shared.scores[i][threadIdx.x] = scores[i / 4][i % 4];
    }
    __syncthreads();
    if constexpr (kColumnWarps > 1) {
#pragma unroll
      for (int i = 0; i < 8 * kTiles; i++)
        scores[i / 4][i % 4] += shared.scores[i][threadIdx.x ^ kWarp];
    }
  }

  __device__ void multiply_values(int half) {
    uint32_t weights[kTiles][4];
    pack_weights(weights, scores);
#pragma unroll
    for (int i = 0; i < kTiles * kSteps; i++) {
      int tile = i / kSteps, step = i % kSteps;
      uint32_t cached[4];
      shared.ring[half % kSlots].template load<true>(cached, origin, tile, step);
      mma(values[2 * step], weights[tile], cached[0], cached[1]);
      mma(values[2 * step + 1], weights[tile], cached[2], cached[3]);
    }
  }

  __device__ void store_split() const {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float weight = rows.softmax[r].total();
      if (rows.indices[r] < 0) continue;
      size_t split = size_t(rows.indices[r] - in.first_token * in.heads) * in.splits + blockIdx.y;
      if (column_of(0) == 0) in.split_softmax[split] = {rows.softmax[r].highest, weight};
#pragma unroll
      for (int tile = 0; tile < 2 * kSteps; tile++) {
        if (column_of(tile) >= in.head_size) continue;
        *reinterpret_cast<float2 *>(in.split_values + split * in.head_size + column_of(tile)) = {
            values[tile][2 * r], values[tile][2 * r + 1]};
      }
    }
  }

  __device__ void run() {
    await_inputs();
    for (int half = 0; half < kSlots; half++) fetch(half);
    load_queries();
    for (int half = 0; half < 2 * page_count; half += 2) {
      await_copy_groups<kSlots - 1>();
      __syncthreads();
      multiply_keys(half);
      share_scores();
      fetch(half + kSlots);
      rows.weigh(in, work, first_key_of(half), scores);
      rows.rescale(values);
      await_copy_groups<kSlots - 1>();
      __syncthreads();
      multiply_values(half + 1);
      __syncthreads();
      fetch(half + 1 + kSlots);
    }
    in.splits > 1 ? store_split() : rows.store(in, 16 * first_step, values);
  }
};

template <class Shape>
__global__ __launch_bounds__(Shape::kThreads) void warps_kernel(
    const __grid_constant__ WarpArguments in) {
  extern __shared__ __align__(128) uint4 shared_memory[];
  let_next_kernel_start();
  WorkTile work(in, blockIdx.x, kRows);
  if (work.rows <= 0) return;
  Shape{in, *reinterpret_cast<typename Shape::Shared *>(shared_memory), work}.run();
}

// A warp takes 16 columns of one head of one token: four lanes across, and eight down the splits.
// All loads are in flight at once.
__global__ __launch_bounds__(kMergeWarps *kWarp) void merge_kernel(
    const __grid_constant__ WarpArguments in) {
  constexpr int kLaneSplits = kSplitLimit / 8;
  let_next_kernel_start();
  await_inputs();
  int lane = lane_index();
  int column = (blockIdx.y * kMergeWarps + threadIdx.x / kWarp) * kMergeColumns + 4 * (lane % 4);
  size_t row = blockIdx.x;
  float2 softmax[kLaneSplits];
  float4 parts[kLaneSplits];
#pragma unroll
  for (int i = 0; i < kLaneSplits; i++) {
    int split = lane / 4 + 8 * i;
    bool real = split < in.splits && column < in.head_size;
    size_t at = row * in.splits + split;
    softmax[i] = real ? in.split_softmax[at] : float2{kNoScore, 0};
    parts[i] =
        real ? *reinterpret_cast<float4 *>(in.split_values + at * in.head_size + column) : float4{};
  }
  float highest = kNoScore;
#pragma unroll
  for (float2 part : softmax) highest = fmaxf(highest, part.x);
  highest = lane_max<4>(highest);
  float weight = 0;
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < kLaneSplits; i++) {
    float decay = exp2f(softmax[i].x - highest);
    weight += decay * softmax[i].y;
    sum = {sum.x + decay * parts[i].x, sum.y + decay * parts[i].y, sum.z + decay * parts[i].z,
           sum.w + decay * parts[i].w};
  }
  float factor = 1 / lane_sum<4>(weight);
  uint2 pairs = {pack_pair(lane_sum<4>(sum.x) * factor, lane_sum<4>(sum.y) * factor),
                 pack_pair(lane_sum<4>(sum.z) * factor, lane_sum<4>(sum.w) * factor)};
  bf16 *to = in.output + (row + size_t(in.first_token) * in.heads) * in.head_size + column;
  if (lane < 4 && column < in.head_size) *reinterpret_cast<uint2 *>(to) = pairs;
}

// Contexts are split until there are about this many blocks.
int wanted_blocks(const Planner &planner) {
  return 2 * planner.multiprocessors;
}

}  // namespace

SplitBuffers prefill_buffers(Planner &planner, int head_size) {
  size_t split_rows = wanted_blocks(planner) * kRows;
  return {planner.buffer<float>(Buffer::kSplitValues, split_rows * head_size),
          planner.buffer<float2>(Buffer::kSplitSoftmax, split_rows)};
}

void prefill_with_mma(Planner &planner, const PrefillArguments &query_blocks,
                      SplitBuffers buffers) {
  int most_splits = MIN(kSplitLimit, query_blocks.window / PAGE_TOKENS + 2);
  if (int context = query_blocks.longest_context) {
    constexpr int kLeastSplitKeys = 4 * PAGE_TOKENS;  // fewer don't repay the merge
    most_splits = MIN(most_splits, DIVIDE_UP(MIN(context, query_blocks.window), kLeastSplitKeys));
  }
  int splits =
      MAX(1, MIN(wanted_blocks(planner) / query_blocks.full_work_tiles(kRows), most_splits));
  WarpArguments in = {query_blocks, buffers, splits};
  dim3 grid(in.cut(kRows), splits);
  with_cache_shape(in, [&]<int kSize, class Item> {
    using Shape = Warps<kSize, Item>;
    planner.launch(warps_kernel<Shape>,
                   {grid, Shape::kThreads, sizeof(typename Shape::Shared), false}, in);
  });
  if (splits == 1) return;
  grid = dim3(in.token_count * in.heads, DIVIDE_UP(in.head_size, kMergeWarps * kMergeColumns));
  planner.launch(merge_kernel, {grid, kMergeWarps * kWarp}, in);
}
