// Causal attention over paged keys and values, on the tensor cores, with an online softmax.
//
// The query heads that share a KV head, for each token of a span, are the rows of one problem:
// row = token * group + head. A block takes 16 * kRowWarps of those rows, and one split of the
// pages that they see. Keys and values pass through a ring in shared memory, half a page at a time.
//
//                     head size, padded to kSize
//                 +-------------+-------------+
//        16 rows  |   warp 0    |   warp 1    |     Warps side by side each multiply their own
//                 +-------------+-------------+     columns, and add up their partial scores
//        16 rows  |   warp 2    |   warp 3    |     through shared memory.
//                 +-------------+-------------+
//
// Keys and values that no row sees are read as zeros, so what their slots hold does not matter.
#pragma once

#include "cuda/attention/arguments.cuh"

struct FlashArguments : AttentionArguments {
  const batch_span *spans;  // NULL: span i is token i
  int first_token;          // of the first span
  int row_blocks;           // for each span and KV head
  int window;
  float scale_log2;  // scores are kept in units of ln 2
  const float *sinks;
  bf16 *output;

  // With several splits, for `merge_kernel`: [token - first_token][head][split]
  int splits;
  float *split_values;
  float2 *split_softmax;

  __device__ float sink_weight(int head, float highest) const {
    return sinks ? exp2f(sinks[head] * float{M_LOG2E} - highest) : 0;
  }
};

// Finite, so that a row that has seen no key yet gives weights of 0, not NaN.
constexpr float kNoScore = -1e30F;

template <int kSize, int kRowWarps, int kColumnWarps, int kSlots>
struct Flash {
  static constexpr int kThreads = kRowWarps * kColumnWarps * kWarp;
  static constexpr int kRows = 16 * kRowWarps;
  static constexpr int kSteps = kSize / kColumnWarps / 16;                  // of a warp's columns
  static constexpr int kResident = kRowWarps == 1 && kSize <= 256 ? 4 : 1;  // caps the registers
  static constexpr int kKeyTiles = PAGE_TOKENS / 8;
  static constexpr int kChunks = kSize / 8;  // 16 bytes each, in a key
  static_assert(kChunks >= 8 && kSteps >= 1 && PAGE_TOKENS * kChunks % kThreads == 0);

  struct Shared {
    uint4 ring[kSlots][PAGE_TOKENS][kChunks];
    float4 scores[kColumnWarps > 1 ? kThreads / kWarp : 1][kKeyTiles][kWarp];
  };

  // One of the two rows that a lane holds.
  struct Row {
    int index;     // token * heads + head, or -1 past the span's end
    int position;  // sees keys in (position - window, position]
    float highest = kNoScore;
    float weight = 0;  // this lane's part of the sum
  };

  const FlashArguments &in;
  Shared &shared;
  int lane = threadIdx.x % kWarp;
  int warp = threadIdx.x / kWarp;
  int first_chunk = warp % kColumnWarps * 2 * kSteps;
  int kv_head = blockIdx.y;
  const batch_token *token;
  int first_key, last_key;     // that any of the block's rows sees
  int first_page, page_count;  // of this split
  Row rows[2];
  uint32_t queries[kSteps][4];
  float scores[kKeyTiles][4];
  float values[2 * kSteps][4] = {};

  // Finds the block's rows and pages. False if the span has too few rows to reach it.
  __device__ bool locate() {
    int index = (gridDim.x - 1 - blockIdx.x) / in.row_blocks;  // Late spans take longest.
    int first_row = blockIdx.x % in.row_blocks * kRows;
    batch_span span = in.spans ? in.spans[index] : batch_span{index, 1};
    int group = in.heads / in.kv_heads;
    token = in.tokens + span.first;
    for (int r = 0; r < 2; r++) {
      int row = first_row + warp / kColumnWarps * 16 + lane / 4 + 8 * r;
      int head = kv_head * group + row % group;
      rows[r].index = row / group < span.count ? (span.first + row / group) * in.heads + head : -1;
      rows[r].position = token->position + row / group;
    }
    first_key = max(0, token->position + first_row / group - in.window + 1);
    last_key = token->position + min(span.count - 1, (first_row + kRows - 1) / group);
    int end_page = last_key / PAGE_TOKENS + 1;
    int split_pages = DIVIDE_UP(end_page - first_key / PAGE_TOKENS, in.splits);
    first_page = first_key / PAGE_TOKENS + blockIdx.z * split_pages;
    page_count = max(0, min(split_pages, end_page - first_page));
    return first_row < span.count * group;
  }

  // Half 2i is the keys of the split's page i, and half 2i + 1 its values.
  __device__ const bf16 *half_page(int half) const {
    return in.page_keys(*token, (first_page + half / 2) * PAGE_TOKENS, kv_head) +
           half % 2 * PAGE_TOKENS * in.head_size;
  }

  // Chunks are swizzled so that eight keys' same chunk lie in unlike banks.
  __device__ uint4 *chunk_at(int half, int key, int chunk) const {
    return &shared.ring[half % kSlots][key][chunk ^ key % 8];
  }

  // Leaves out the key at `skipped`.
  __device__ void fetch(int half, int skipped = -1) const {
    if (half < 2 * page_count) {
      const bf16 *from = half_page(half);
#pragma unroll
      for (int i = threadIdx.x, n = 0; n < PAGE_TOKENS * kChunks / kThreads; i += kThreads, n++) {
        int key = i / kChunks;
        int chunk = i % kChunks;
        int position = (first_page + half / 2) * PAGE_TOKENS + key;
        bool seen = position >= first_key && position <= last_key && 8 * chunk < in.head_size;
        if (position == skipped) continue;
        copy_async(chunk_at(half, key, chunk), from + key * in.head_size + 8 * chunk, seen);
      }
    }
    close_copy_group();
  }

  __device__ int column_of(int tile) const {
    return 8 * (first_chunk + tile) + 2 * (lane % 4);
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; i++) {
      int row = rows[i % 2].index;
      int column = column_of(i / 2);
      const bf16 *from = in.queries + ptrdiff_t{row} * in.head_size + column;
      bool real = row >= 0 && column < in.head_size;
      queries[i / 4][i % 4] = real ? *reinterpret_cast<const uint32_t *>(from) : 0;
    }
  }

  __device__ void multiply_keys(int half) {
    memset(scores, 0, sizeof scores);
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; tile += 2) {
        uint32_t keys[4];
        load_matrices<false>(keys, chunk_at(half, 8 * (tile + lane / 16) + lane % 8,
                                            first_chunk + 2 * step + lane / 8 % 2));
        mma(scores[tile], queries[step], keys[0], keys[1]);
        mma(scores[tile + 1], queries[step], keys[2], keys[3]);
      }
    }
  }

  // A barrier, across which warps side by side add up their scores.
  __device__ void share_scores() {
    if constexpr (kColumnWarps > 1) {
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; tile++) {
        const float *own = scores[tile];
        shared.scores[warp][tile][lane] = {own[0], own[1], own[2], own[3]};
      }
      memset(scores, 0, sizeof scores);
    }
    __syncthreads();
    if constexpr (kColumnWarps > 1) {
#pragma unroll
      for (int i = 0; i < kColumnWarps * kKeyTiles; i++) {
        float4 part =
            shared.scores[warp - warp % kColumnWarps + i / kKeyTiles][i % kKeyTiles][lane];
        float *sum = scores[i % kKeyTiles];
        sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
      }
    }
  }

  // Turns scores into weights, and rescales what earlier pages gave.
  __device__ void weigh(int page) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      Row &row = rows[r];
      int nearest = row.position - page * PAGE_TOKENS - 2 * (lane % 4);
      float highest = row.highest;
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; i++) {
        float &score = scores[i / 2][2 * r + i % 2];
        unsigned distance = nearest - (i / 2 * 8 + i % 2);  // Later keys wrap around.
        score = distance < unsigned(in.window) ? score * in.scale_log2 : -INFINITY;
        highest = fmaxf(highest, score);
      }
      highest = lane_max<1, 4>(highest);
      float decay = exp2f(row.highest - highest);
      row.highest = highest;
      row.weight *= decay;
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; i++) {
        float &score = scores[i / 2][2 * r + i % 2];
        row.weight += score = exp2f(score - highest);
      }
      if (__all_sync(kAllLanes, decay == 1)) continue;
#pragma unroll
      for (auto &tile : values) tile[2 * r] *= decay, tile[2 * r + 1] *= decay;
    }
  }

  __device__ void multiply_values(int half) {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; tile += 2) {
      const float *low = scores[tile];
      const float *high = scores[tile + 1];
      uint32_t weights[4] = {pack_pair(low[0], low[1]), pack_pair(low[2], low[3]),
                             pack_pair(high[0], high[1]), pack_pair(high[2], high[3])};
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        uint32_t cached[4];
        load_matrices<true>(
            cached, chunk_at(half, 8 * tile + lane % 16, first_chunk + 2 * step + lane / 16));
        mma(values[2 * step], weights, cached[0], cached[1]);
        mma(values[2 * step + 1], weights, cached[2], cached[3]);
      }
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const Row &row = rows[r];
      float weight = lane_sum<1, 4>(row.weight);
      if (row.index < 0) continue;
      size_t split = size_t(row.index - in.first_token * in.heads) * in.splits + blockIdx.z;
      if (in.splits > 1 && column_of(0) == 0) in.split_softmax[split] = {row.highest, weight};
      float factor = 1 / (weight + in.sink_weight(row.index % in.heads, row.highest));
#pragma unroll
      for (int tile = 0; tile < 2 * kSteps; tile++) {
        int column = column_of(tile);
        float2 pair = {values[tile][2 * r], values[tile][2 * r + 1]};
        if (column >= in.head_size) continue;
        if (in.splits > 1) {
          *reinterpret_cast<float2 *>(in.split_values + split * in.head_size + column) = pair;
        } else {
          *reinterpret_cast<uint32_t *>(in.output + size_t(row.index) * in.head_size + column) =
              pack_pair(pair.x * factor, pair.y * factor);
        }
      }
    }
  }

  // A single token's step writes only its own key and value, so the rest need not wait.
  __device__ void fill_ring_early() {
    for (int half = 0; half < kSlots; half++) fetch(half, last_key);
    int own_half = 2 * (last_key / PAGE_TOKENS - first_page) + threadIdx.x / kChunks;
    int key = last_key % PAGE_TOKENS;
    int chunk = threadIdx.x % kChunks;
    bool fetches =
        threadIdx.x < 2 * kChunks && own_half >= 0 && own_half < min(kSlots, 2 * page_count);
    const bf16 *from = fetches ? half_page(own_half) + key * in.head_size + 8 * chunk : nullptr;
    await_inputs();
    if (fetches) copy_async(chunk_at(own_half, key, chunk), from, 8 * chunk < in.head_size);
    close_copy_group();
    load_queries();
    await_copy_groups<0>();
  }

  __device__ void run() {
    let_next_kernel_start();
    if (!locate()) return;
    if constexpr (kRowWarps == 1) {
      fill_ring_early();
    } else {
      await_inputs();
      for (int half = 0; half < kSlots; half++) fetch(half);
      load_queries();
    }
    for (int half = 0; half < 2 * page_count; half += 2) {
      await_copy_groups<kSlots - 1>();
      __syncthreads();
      multiply_keys(half);
      share_scores();
      fetch(half + kSlots);
      weigh(first_page + half / 2);
      await_copy_groups<kSlots - 1>();
      __syncthreads();
      multiply_values(half + 1);
      __syncthreads();
      fetch(half + 1 + kSlots);
    }
    store();
  }
};

template <class Shape>
__global__ __launch_bounds__(Shape::kThreads, Shape::kResident) void flash_kernel(
    const __grid_constant__ FlashArguments in) {
  extern __shared__ uint4 shared_memory[];
  Shape{in, *reinterpret_cast<typename Shape::Shared *>(shared_memory)}.run();
}
