// What the prefill kernels share: how they cut up the work, and what a lane does with its rows. A
// *query block* is a run of one sequence's tokens in a step (model/step/batch.h).
//
// The query heads that share a KV head, for each token of a query block, are the rows of one
// problem: row = token * group + head. A work tile is a run of those rows.
#pragma once

#include "cuda/attention/softmax.cuh"

struct PrefillArguments : AttentionArguments {
  const query_block *query_blocks;
  int query_block_count;
  int longest_query_block;
  int longest_context;
  int first_token;  // of the first query block
  int token_count;  // of all query blocks
  bf16 *queries;    // [kv_heads][token_count][group][head_size], rotated
  // For each query block and KV head. A short query block leaves some of them empty.
  int block_work_tiles;

  // Cuts the query blocks into work tiles of `rows`, and returns their number.
  int cut(int rows) {
    block_work_tiles = DIVIDE_UP(longest_query_block * group, rows);
    return query_block_count * block_work_tiles * kv_heads;
  }

  // About how many work tiles are not empty.
  int full_work_tiles(int rows) const {
    return MAX(query_block_count, DIVIDE_UP(token_count * group, rows)) * kv_heads;
  }

  __device__ bf16 *query(int kv_head, int row) const {
    return queries + (size_t(kv_head) * token_count * group + row) * head_size;
  }
};

// Rotates the query blocks' queries into `queries`, and their keys and values into the cache.
void prefill_rope(Planner &planner, const PrefillArguments &in);

// For contexts that are split among blocks: [token - first_token][head][split]
struct SplitBuffers {
  float *split_values;    // attention over a part of the context
  float2 *split_softmax;  // that part's highest score and total weight
};
SplitBuffers prefill_buffers(Planner &planner, int head_size);

// Attention for query blocks of the same few rows. False if it doesn't suit them.
bool attend_decode_rows(Planner &planner, const PrefillArguments &blocks, uint4 *partials);

// Attention for the query blocks. The first runs on any card. The second needs Hopper and enough
// work, and otherwise returns false.
void prefill_with_mma(Planner &planner, const PrefillArguments &query_blocks, SplitBuffers buffers);
bool prefill_with_wgmma(Planner &planner, const PrefillArguments &query_blocks);

// Work tiles are numbered from the last rows of the last query block, as those take longest.
struct WorkTile {
  const batch_token *token;  // the query block's first
  int kv_head;
  int first_row;                      // in the query block
  int rows;                           // none if the query block is too short
  int query_row;                      // the first, among all of the KV head's
  int first_position, last_position;  // of the last keys that its first and its last row see
  int first_key;

  __device__ WorkTile(const PrefillArguments &in, int index, int row_limit) {
    int run = in.query_block_count * in.block_work_tiles - 1 - index / in.kv_heads;
    query_block query_rows = in.query_blocks[run / in.block_work_tiles];
    token = in.tokens + query_rows.first;
    kv_head = index % in.kv_heads;
    first_row = run % in.block_work_tiles * row_limit;
    rows = min(row_limit, query_rows.count * in.group - first_row);
    query_row = (query_rows.first - in.first_token) * in.group + first_row;
    first_position = token->position + first_row / in.group;
    last_position = token->position + (first_row + rows - 1) / in.group;
    if (in.sees_block) first_position = last_position = token->position + query_rows.count - 1;
    first_key = max(0, first_position - in.window + 1);
    if (rows <= 0) return;
    first_position += in.keys_ahead(token[first_row / in.group]);
    last_position += in.keys_ahead(token[(first_row + rows - 1) / in.group]);
  }
};

// The two rows that a lane has in `mma` fragments, of which it has a pair of columns in each tile.
struct LaneRows {
  int indices[2];    // token * heads + head, or -1 past the work tile's end
  int positions[2];  // A row sees the keys in (position - window, position].
  unsigned windows[2];
  Softmax softmax[2];
  float decays[2];

  __device__ LaneRows(const PrefillArguments &in, const WorkTile &work, int warp_row,
                      bool with_sinks) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      int row = warp_row + lane_index() / 4 + 8 * r;
      int token = (work.first_row + row) / in.group;
      int head = work.kv_head * in.group + (work.first_row + row) % in.group;
      indices[r] = row < work.rows ? int(work.token - in.tokens + token) * in.heads + head : -1;
      positions[r] = in.sees_block ? work.last_position : work.token->position + token;
      int ahead = row < work.rows ? in.keys_ahead(work.token[token]) : 0;
      positions[r] += ahead;
      windows[r] = unsigned(in.window) + ahead;
      if (with_sinks) softmax[r].add_sink(in, head);
    }
  }

  // Masks the scores of the keys from `first_key` on, and turns them into softmax weights.
  template <int kTiles>
  __device__ void weigh(const PrefillArguments &in, const WorkTile &work, int first_key,
                        float (&scores)[kTiles][4]) {
    if (first_key + 8 * kTiles - 1 > work.first_position ||
        work.last_position - first_key >= in.window) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; i++) {
        int key = first_key + 2 * (threadIdx.x % 4) + i / 4 * 8 + i % 2;
        unsigned distance = positions[i / 2 % 2] - key;  // Later keys wrap around.
        if (distance >= windows[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
      decays[r] = softmax[r].weigh<2 * kTiles>(
          [&](int i) -> float & { return scores[i / 2][2 * r + i % 2]; });
    }
  }

  // The online softmax's correction of the sums so far.
  template <int kTiles>
  __device__ void rescale(float (&values)[kTiles][4]) const {
    if (__all_sync(kAllLanes, decays[0] == 1 && decays[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; i++) values[i / 4][i % 4] *= decays[i / 2 % 2];
  }

  // Neighbouring lanes trade a pair from two tiles, so that a store fills whole sectors.
  template <int kTiles>
  __device__ void store(const PrefillArguments &in, int first_column,
                        const float (&values)[kTiles][4]) const {
    bool odd = threadIdx.x % 2;
    first_column += 8 * odd + 2 * (threadIdx.x & 2);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float factor = __fdividef(1, softmax[r].total());
      bf16 *row = in.output + ptrdiff_t{indices[r]} * in.head_size + first_column;
#pragma unroll
      for (int step = 0; step < kTiles / 2; step++) {
        auto pair_of = [&](int tile) {
          return pack_pair(values[tile][2 * r] * factor, values[tile][2 * r + 1] * factor);
        };
        uint32_t low = pair_of(2 * step), high = pair_of(2 * step + 1);
        uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        if (indices[r] < 0 || first_column + 16 * step >= in.head_size) continue;
        *reinterpret_cast<uint2 *>(row + 16 * step) = {odd ? traded : low, odd ? high : traded};
      }
    }
  }
};

// Weights as the A of products with the values, 16 keys to each.
template <int kSteps>
__device__ void pack_weights(uint32_t (&to)[kSteps][4], const float (&weights)[2 * kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; i++) {
    to[i / 4][i % 4] = pack_pair(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
  }
}
