// What decode attention's kernels share. A block takes up to kQueries queries of one KV head, and
// one split of the context. For each stage of it, warps share out the keys to score them, and then
// the columns to weigh the values.
#pragma once

#include "cuda/attention/decode_pipeline.cuh"

constexpr int kDecodeWarps = 4;
constexpr int kDecodeThreads = kDecodeWarps * kWarp;

// Queries come in one or two sets of 8, which are the width of an `mma`.
template <int kSize, class Item, int kSets>
struct DecodeBlock {
  using Stages = DecodePipeline<kSize, Item, kDecodeWarps>;
  using Half = Stages::Half;
  static constexpr int kQueries = 8 * kSets;
  static constexpr int kKeys = Stages::kKeys;
  static constexpr int kTiles = kKeys / 16;
  // Where a stage has fewer tiles of keys than warps, they split the columns into parts too.
  static constexpr int kParts = MAX(1, kDecodeWarps / kTiles);
  static constexpr int kWarpTiles = kTiles * kParts / kDecodeWarps;
  static constexpr int kKeySteps = kSize / 16 / kParts;
  static constexpr int kValueSteps = kSize / 16 / kDecodeWarps;
  static constexpr int kQuads = kQueries * kSize / 4;

  // The ring's halves follow.
  struct alignas(128) Shared {
    Slab<kSize, bf16, kQueries> queries;
    float2 scores[kParts][kTiles][kQueries][8];  // of keys i and i + 8
    Barrier landed[Stages::kSlotLimit];
  };

  const DecodeArguments &in;
  Shared &shared;
  Split split;
  unsigned warp;
  unsigned lane = lane_index();
  int kv_head = split.team % in.kv_heads;

  // A KV head's queries are numbered row * group + head.
  int first_query = split.team / in.kv_heads * kQueries;
  int query_count = min(kQueries, in.rows *in.group - first_query);

  const batch_token &last = in.last_row(split.sequence);
  int position = last.position;
  Stages ring = {.in = in,
                 .landed = shared.landed,
                 .halves = reinterpret_cast<Half *>(&shared + 1),
                 .table = in.table_of(last),
                 .kv_head = kv_head,
                 .begin = split_end(split.index + 1),
                 .end = split_end(split.index),
                 .first_key = int(warp) * Stages::kWarpKeys};
  SplitKvMerge<kQuads, MAX(4, kSize / 32)> merger{
      in.split_kv_partials + split.first_partial * kQuads, split.index, split.count,
      kSize / 4 * query_count};
  unsigned first_tile = warp / kParts * kWarpTiles;
  unsigned first_value_step = warp * kValueSteps;
  unsigned key_origin = Half::origin(first_tile, warp % kParts * kKeySteps, ring.phase);
  unsigned value_origin = Half::origin(0, first_value_step, ring.phase);

  Softmax softmax[kSets];                     // of query lane / 4 in each
  uint32_t queries[kSets][kKeySteps / 2][4];  // as the B of two `mma`s
  float values[2 * kValueSteps][4] = {};      // With one set, rows 8 to 15 are idle.

  __device__ int split_end(int index) const {
    unsigned keys = in.keys_seen(split.sequence);
    return position + 1 - index * (keys / split.count) - min(index, keys % split.count);
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < kSets * kKeySteps; i += 2) {
      unsigned set = i / kKeySteps, step = i % kKeySteps;
      unsigned chunk = 2 * (warp % kParts * kKeySteps + step) + lane / 8;
      load_matrices<false>(queries[set][step / 2], shared.queries.at(8 * set + lane % 8, chunk));
    }
  }

  // Keys are the rows of this product, and queries its columns. sees(set, i, key) says whether
  // query 2 * (lane % 4) + i of a set sees a key of the stage.
  template <class Sees>
  __device__ void score(Half &half, Sees sees) {
    constexpr int kChains = 4 / kWarpTiles / kSets;  // of dependent products, for each tile and set
    float sums[kSets][kWarpTiles][kChains][4] = {};
#pragma unroll
    for (int i = 0; i < kKeySteps * kWarpTiles; i++) {
      int step = i / kWarpTiles, tile = i % kWarpTiles;
      uint32_t keys[4];
      half.template load<false>(keys, key_origin, tile, step);
#pragma unroll
      for (int set = 0; set < kSets; set++) {
        const uint32_t *query = &queries[set][step / 2][step % 2 * 2];
        mma(sums[set][tile][step % kChains], keys, query[0], query[1]);
      }
    }
#pragma unroll
    for (int n = 0; n < 2 * kWarpTiles * kSets; n++) {
      int i = n % 2, own_tile = n / 2 % kWarpTiles, set = n / 2 / kWarpTiles;
      int tile = first_tile + own_tile, key = 16 * tile + lane / 4;
      float2 pair = {};
#pragma unroll
      for (auto &chain : sums[set][own_tile]) pair.x += chain[i], pair.y += chain[i + 2];
      shared.scores[warp % kParts][tile][8 * set + 2 * (lane % 4) + i][lane / 4] = {
          sees(set, i, key) ? pair.x : -INFINITY, sees(set, i, key + 8) ? pair.y : -INFINITY};
    }
  }

  // Every warp takes the softmax of all the scores, and so none waits for another.
  __device__ void weigh(uint32_t (&weights)[kTiles][4], int set) {
    float scores[kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kParts * kTiles; i++) {
      float4 part =
          reinterpret_cast<float4 *>(shared.scores[i / kTiles][i % kTiles][8 * set])[lane];
      float *sum = scores[i % kTiles];
      if (i >= kTiles) part = {part.x + sum[0], part.y + sum[1], part.z + sum[2], part.w + sum[3]};
      memcpy(sum, &part, sizeof part);
    }
    float decay = softmax[set].template weigh<4 * kTiles>(
        [&](int i) -> float & { return scores[i / 4][i % 4]; });
#pragma unroll
    for (auto &tile : values) tile[2 * set] *= decay, tile[2 * set + 1] *= decay;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) {
      weights[tile][set] = pack_pair(scores[tile][0], scores[tile][2]);
      weights[tile][2 + set] = pack_pair(scores[tile][1], scores[tile][3]);
    }
  }

  __device__ void add_values(Half &half, const uint32_t (&weights)[kTiles][4]) {
#pragma unroll
    for (int i = 0; i < kTiles * kValueSteps; i++) {
      int tile = i / kValueSteps, step = i % kValueSteps;
      uint32_t cached[4];
      half.template load<true>(cached, value_origin, tile, step);
      mma(values[2 * step], weights[tile], cached[0], cached[1]);
      mma(values[2 * step + 1], weights[tile], cached[2], cached[3]);
    }
  }

  // As for `score`, but sees(set, i, key, stage) also gets the stage, where 0 is the latest.
  template <class Sees>
  __device__ void attend(Sees sees) {
    for (int stage = 1, last_key = ring.last_key;; stage++, last_key = kKeys) {
      score(ring.await_oldest(), [&](int set, int i, int key) {
        return key <= last_key && sees(set, i, key, stage - 1);
      });
      ring.replace_oldest();
      uint32_t weights[kTiles][4] = {};
#pragma unroll
      for (int set = 0; set < kSets; set++) weigh(weights, set);
      add_values(ring.await_oldest(), weights);
      if (stage == ring.stages) return;
      ring.replace_oldest();
    }
  }

  // Writes a quad of the result. Four quads make 16 columns of a head, and each holds two pairs of
  // them that are 8 columns apart.
  __device__ void deliver(bf16 *head, unsigned quad, QuadSums all) const {
    float factor = __fdividef(1, all.weight);
    unsigned column = quad / 4 * 16 + quad % 4 * 2;
    auto *to = reinterpret_cast<uint32_t *>(head + column);
    for (int i : {0, 1}) {
      uint32_t pair = pack_pair(all.sums[2 * i] * factor, all.sums[2 * i + 1] * factor);
      if (column + 8 * i < in.head_size) to[4 * i] = pair;
    }
  }

  template <class Take>
  __device__ void hand_over(Take take) const {
#pragma unroll
    for (int set = 0; set < kSets; set++) {
      float weight = softmax[set].total();
      unsigned query = 8 * set + lane / 4;
      if (query >= query_count) continue;
#pragma unroll
      for (int step = 0; step < kValueSteps; step++) {
        const float *low = values[2 * step] + 2 * set, *high = values[2 * step + 1] + 2 * set;
        take(query * (kSize / 4) + 4 * (first_value_step + step) + lane % 4,
             QuadSums{{low[0], low[1], high[0], high[1]}, weight}, softmax[set].highest);
      }
    }
  }

  // output_of(query) is where a query's result goes.
  template <class OutputOf>
  __device__ void finish(OutputOf output_of) {
    auto to_output = [&](unsigned quad, QuadSums all, float = 0) {
      deliver(output_of(quad / (kSize / 4)), quad % (kSize / 4), all);
    };
    if (split.count == 1) return hand_over(to_output);
    hand_over(
        [&](unsigned quad, QuadSums part, float highest) { merger.send(quad, part, highest); });
    merger.collect(to_output);
  }
};

// Makes a block of type Shape and runs it, unless it is not needed.
template <class Shape>
__device__ void run_decode_block(const DecodeArguments &in) {
  extern __shared__ __align__(128) uint4 shared_memory[];
  let_next_kernel_start();
  Split split = find_split<Shape::kKeys>(in);
  if (split.sequence >= in.count) return;
  Shape{{in, *reinterpret_cast<typename Shape::Shared *>(shared_memory), split, warp_index()}}
      .run();
}

// Completes the arguments, given their `count`, `rows` and `first_row`.
template <class Shape>
void launch_decode(Planner &planner, void (*kernel)(DecodeArguments), DecodeArguments in) {
  constexpr int kRingBytes = 96 << 10;  // on Hopper, where two blocks then share a multiprocessor
  constexpr int kLeastRingBytes = 64 << 10;  // a stage of the widest heads
  in.span = in.window + MIN(in.rows - 1, INT32_MAX - in.window);
  in.teams = in.kv_heads * DIVIDE_UP(in.rows * in.group, Shape::kQueries);
  int most_stages = MIN(kSplitLimit, (in.span - 1) / Shape::kKeys + 1);
  in.most_splits = MIN(most_stages, planner.multiprocessors);
  int wanted = MIN(planner.multiprocessors / in.teams, in.count * in.most_splits);
  in.shares = in.most_splits == 1 ? 1 : MAX(1, wanted);
  int blocks = (in.count + in.shares - 1) * in.teams;

  int half_bytes = sizeof(typename Shape::Half);
  int room_bytes = planner.hopper ? kRingBytes : 0;
  if (planner.spare_bytes())
    room_bytes = MIN(room_bytes, planner.spare_bytes() - int(sizeof(typename Shape::Shared)));
  int most_slots = MIN(Shape::Stages::kSlotLimit, 2 * most_stages);
  in.slots = MIN(MAX(room_bytes, kLeastRingBytes) / half_bytes, most_slots);
  int shared_bytes = sizeof(typename Shape::Shared) + in.slots * half_bytes;
  planner.launch(kernel, {blocks, kDecodeThreads, shared_bytes}, in);
}
