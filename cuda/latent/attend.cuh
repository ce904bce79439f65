// What the two kernels of latent attention (latent_attend_op) share: how they cut up the work, how
// queries and keys reach shared memory, and where results go.
//
// A *sequence* here is rows that see the same list of keys, each up to its own: a query block, or
// else one row. Its queries are numbered row * heads + head, and a block takes a tile of them and a
// split of the keys (attention/split_kv.cuh). Sequences and tiles are dealt from the last, as those
// take longest.
#pragma once

#include "cuda/attention/cache.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/hopper.cuh"
#include "cuda/latent/results.cuh"

constexpr int kAttendThreads = 2 * kWarpGroup;  // The second warp group fetches.

struct AttendArguments : LatentArguments {
  int heads;  // `head_places` times the ranks
  int head_places;
  const uint8_t *absorbed;
  size_t rank_bytes;
  chosen_tokens chosen;
  int top_k;
  uint8_t *results;
  uint8_t *split_results;  // [partial][tile_size]

  const query_block *query_blocks;  // NULL: the first `count` rows are the sequences
  int count;
  int tile_size;  // in queries, and a stage has as many keys
  int teams, shares, most_splits;
  int slots;       // in the ring of `attend_mma.cu`
  bool read_once;  // no two blocks are likely to read the same keys

  __device__ query_block rows_of(int sequence) const {
    return query_blocks ? query_blocks[count - 1 - sequence] : query_block{count - 1 - sequence, 1};
  }

  // With an indexer it is an estimate, as the choice is not yet made.
  __device__ int keys_seen(int sequence) const {
    if (sequence >= count) return 0;
    query_block own = rows_of(sequence);
    int keys = keys_of_row(own.first + own.count - 1);
    return max(1, chosen.places ? min(keys, top_k / ranks) : keys);
  }
};

// Each adds the kernel for tiles of its size.
constexpr int kMmaTileSize = 32, kWgmmaTileSize = 64;
void attend_with_mma(Planner &planner, AttendArguments in, int blocks);
void attend_with_wgmma(Planner &planner, const AttendArguments &in, int blocks);

// A block's queries.
template <int kTileSize>
struct QueryTile {
  const AttendArguments &in;
  Split split = find_split<kTileSize>(in);
  query_block rows = split.sequence < in.count ? in.rows_of(split.sequence) : query_block{};
  int first = (in.teams - 1 - split.team) * kTileSize;
  int count = min(kTileSize, rows.count *in.heads - first);  // The block is idle unless positive.

  // Queries past the count stand for the last.
  __device__ int row_of(int query) const {
    return rows.first + unsigned(first + min(query, count - 1)) / in.heads;
  }

  // The rank whose head it is, and its place in that rank's [rows][head_places].
  __device__ int2 place_of(int query) const {
    unsigned head = unsigned(first + query) % in.heads;
    return {int(head / in.head_places),
            int(row_of(query) * in.head_places + head % in.head_places)};
  }

  __device__ const bf16 *absorbed(int query) const {
    auto [rank, place] = place_of(query);
    return reinterpret_cast<const bf16 *>(in.absorbed + rank * in.rank_bytes) +
           ptrdiff_t{place} * (in.latent_size + in.rope_size);
  }

  __device__ ptrdiff_t result_bytes() const {
    return latent_result_bytes(in.latent_size, sizeof(bf16));
  }

  __device__ uint8_t *whole_result(int query) const {
    auto [rank, place] = place_of(query);
    return in.results + (rank * in.rows * in.head_places + place) * result_bytes();
  }

  __device__ uint8_t *split_result(int index, int query) const {
    return in.split_results + ((split.first_partial + index) * kTileSize + query) * result_bytes();
  }

  // Where this block's result for a query goes; NULL past the count.
  __device__ uint8_t *result(int query) const {
    if (query >= count) return nullptr;
    return split.count == 1 ? whole_result(query) : split_result(split.index, query);
  }
};

// Queries or keys in shared memory: eight panels of the latent, and one of the rotated part.
template <int kRows>
struct LatentTile {
  static constexpr int kColumns = 64;
  static constexpr int kPanels = (kLatentLimit + kRopeLimit) / kColumns;
  static constexpr int kRounds = kRows * 8 / kWarpGroup;
  using Panel = Slab<kColumns, bf16, kRows>;
  Panel panels[kPanels];

  __device__ static int row_in(int round) {
    return round * kWarpGroup / 8 + threadIdx.x % kWarpGroup / 8;
  }

  // A warp group starts to copy the rows that source(round) gives, or zeros where it gives NULL.
  template <class Source>
  __device__ void fetch(const LatentArguments &in, bool read_once, Source source) {
    uint64_t policy = cache_policy(read_once);
    int column = threadIdx.x % 8 * 8;
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      const bf16 *row = source(round), *from = (row ? row : in.cache) + column;
      uint4 *to = panels[0].at(row_in(round), threadIdx.x % 8);
      int latent_left = row ? in.latent_size - column : 0;
#pragma unroll
      for (int panel = 0; panel < kPanels - 1; panel++, to += sizeof(Panel) / sizeof *to) {
        copy_async(to, from + panel * kColumns, panel * kColumns < latent_left, policy);
      }
      copy_async(to, from + in.latent_size, row && column < in.rope_size, policy);
    }
  }

  __device__ void fetch_queries(const QueryTile<kRows> &queries) {
    fetch(queries.in, false, [&](int round) {
      return row_in(round) < queries.count ? queries.absorbed(row_in(round)) : nullptr;
    });
  }
};

// A block's keys, in stages. They come from the page table, before the wait. But a row that sees
// more tokens than the indexer keeps must wait for the indexer's list, which is then read as a
// table of pages of one token.
template <int kKeys>
struct KeySplit {
  using Tile = LatentTile<kKeys>;

  const QueryTile<kKeys> &queries;
  const int32_t *table;
  unsigned page_tokens, page_slots;
  bool listed;
  int begin, end;
  int next;                  // the first key of the next stage to fetch
  int pages[Tile::kRounds];  // of this thread's keys in that stage

  __device__ explicit KeySplit(const QueryTile<kKeys> &queries) : queries(queries) {
    const AttendArguments &in = queries.in;
    int row = queries.row_of(kKeys), keys = in.keys_of_row(row);
    table = in.table_of(row), page_tokens = in.page_tokens, page_slots = in.page_slots;
    listed = in.chosen.places && in.tokens[row].position >= in.top_k;
    if (listed) {
      await_inputs();
      keys = __ldcg(in.chosen.counts + row);
      table = in.chosen.places + ptrdiff_t{row} * in.top_k, page_tokens = page_slots = 1;
    }
    unsigned stages = DIVIDE_UP(keys, kKeys), index = queries.split.index;
    next = begin = stages * index / queries.split.count * kKeys;
    end = min(keys, stages * (index + 1) / queries.split.count * kKeys);
    look_up();
  }

  __device__ void look_up() {
#pragma unroll
    for (int round = 0; round < Tile::kRounds; round++) {
      int key = next + Tile::row_in(round);
      pages[round] = key < end ? __ldcg(table + key / page_tokens) : 0;
    }
  }

  // False if none is left.
  __device__ bool fetch_stage(Tile &tile) {
    if (next >= end) return false;
    tile.fetch(queries.in, queries.in.read_once, [&](int round) {
      int key = next + Tile::row_in(round);
      return key < end ? queries.in.entry(pages[round] * page_slots + key % page_tokens) : nullptr;
    });
    next += kKeys;
    look_up();
    return true;
  }

  // A query sees the keys before this one.
  __device__ int end_for(int query) const {
    return listed ? end : min(end, queries.in.keys_of_row(queries.row_of(query)));
  }
};

// Turns a lane's scores of one query into weights, as `Softmax::weigh`. They are pairs of keys 8
// apart, as in `mma` fragments, and the query sees only `seen` of the stage's keys.
template <int kCount, class Score>
__device__ float weigh_scores(Softmax &softmax, int seen, Score score) {
  seen -= threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    score(i) = i / 2 * 8 + i % 2 < seen ? score(i) * float{M_LOG2E} : -INFINITY;
  }
  return softmax.weigh<kCount>(score);
}

// Stores a query's log-sum-exp, and returns what its sums are to be multiplied by.
__device__ inline float finish_softmax(const Softmax &softmax, uint8_t *result, int latent_size) {
  float total = softmax.total();
  if (result && threadIdx.x % 4 == 0) {
    *logarithm_of(result, latent_size) = (softmax.highest + __log2f(total)) * float{M_LN2};
  }
  return total == 0 ? 0 : __fdividef(1, total);
}

// Multiplies the two rows that a lane has in `mma` fragments.
template <int kTiles>
__device__ void scale_rows(float (&sums)[kTiles][4], float2 factors) {
  if (__all_sync(kAllLanes, factors.x == 1 && factors.y == 1)) return;
#pragma unroll
  for (int i = 0; i < 4 * kTiles; i++) sums[i / 4][i % 4] *= i / 2 % 2 ? factors.y : factors.x;
}

// Stores a warp's sums for 16 queries. Neighbouring lanes trade a pair from two tiles, so that a
// store fills whole sectors.
template <int kTileSize, int kTiles>
__device__ void store_results(const QueryTile<kTileSize> &queries, int first_query, int column,
                              const float (&sums)[kTiles][4]) {
  bool odd = threadIdx.x % 2;
  column += 8 * odd + 2 * (threadIdx.x & 2);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    auto *result = reinterpret_cast<bf16 *>(queries.result(first_query + lane_index() / 4 + 8 * r));
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      uint32_t low = pack_pair(sums[tile][2 * r], sums[tile][2 * r + 1]);
      uint32_t high = pack_pair(sums[tile + 1][2 * r], sums[tile + 1][2 * r + 1]);
      uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      if (!result || column + 8 * tile >= queries.in.latent_size) continue;
      *reinterpret_cast<uint2 *>(result + column + 8 * tile) = {odd ? traded : low,
                                                                odd ? high : traded};
    }
  }
}

// What a block does that has no queries.
__device__ inline void stay_idle() {
  if (blockIdx.x == 0) await_inputs();
}
