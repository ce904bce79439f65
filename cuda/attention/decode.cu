// All of attention for sequences that bring one token, in one kernel.
//
// A block takes up to eight query heads of one KV head, and one split of the context. For each
// stage of it, warps share out the keys to score them, and then the columns to weigh the values.
//
// Earlier steps wrote all keys but the token's own, so the ring fills before the block waits for
// the projections. The own key and value go straight from the rotation into split 0's first stage.
#include "cuda/attention/decode_pipeline.cuh"
#include "cuda/attention/rope.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kHeads = 8;
constexpr int kRingBytes = 96 << 10;  // on Hopper, where two blocks then share a multiprocessor
constexpr int kLeastRingBytes = 64 << 10;  // a stage of the widest heads

template <int kSize, class Item>
struct DecodeBlock {
  using Stages = DecodePipeline<kSize, Item, kWarps>;
  using Half = Stages::Half;
  using HeadRope = Rope<kSize>;
  static constexpr int kKeys = Stages::kKeys;
  static constexpr int kTiles = kKeys / 16;
  static constexpr int kParts = MAX(1, kWarps / kTiles);  // of the columns, where tiles are few
  static constexpr int kWarpTiles = kTiles * kParts / kWarps;
  static constexpr int kKeySteps = kSize / 16 / kParts;
  static constexpr int kValueSteps = kSize / 16 / kWarps;
  static constexpr int kRounds = DIVIDE_UP((2 + kHeads) * HeadRope::kTeam, kThreads);
  static constexpr int kQuads = kHeads * kSize / 4;

  // The ring's halves follow.
  struct alignas(128) Shared {
    Slab<kSize, bf16, kHeads> queries;
    float2 scores[kParts][kTiles][kHeads][8];  // of keys i and i + 8
    Barrier landed[Stages::kSlotLimit];
  };

  const DecodeArguments &in;
  Shared &shared;
  Split split;
  unsigned warp;
  unsigned lane = lane_index();
  int kv_head = split.team % in.kv_heads;
  int first_head = kv_head * in.group + split.team / in.kv_heads * kHeads;
  int heads = min(kHeads, (kv_head + 1) * in.group - first_head);
  bf16 *output = in.output + (size_t(split.token) * in.heads + first_head) * in.head_size;

  int position = in.tokens[split.token].position;
  Stages ring = {.in = in,
                 .landed = shared.landed,
                 .halves = reinterpret_cast<Half *>(&shared + 1),
                 .table = in.table_of(in.tokens[split.token]),
                 .kv_head = kv_head,
                 .begin = split_end(split.index + 1),
                 .end = split_end(split.index),
                 .first_key = int(warp) * Stages::kWarpKeys};
  SplitKvMerge<kQuads, MAX(4, kSize / 32)> merger{
      in.split_kv_partials + split.first_partial * kQuads, split.index, split.count,
      kSize / 4 * heads};
  unsigned first_tile = warp / kParts * kWarpTiles;
  unsigned first_value_step = warp * kValueSteps;
  unsigned key_origin = Half::origin(first_tile, warp % kParts * kKeySteps, ring.phase);
  unsigned value_origin = Half::origin(0, first_value_step, ring.phase);

  HeadRope rotation{in, split.token, position};
  HeadRope::Head turns[kRounds];
  const uint4 *own_from = nullptr;  // a chunk of the own key or value, to pass on to the cache
  uint4 *own_to = nullptr;

  Softmax softmax;                        // of head lane / 4
  uint32_t queries[kKeySteps / 2][4];     // as the B of two `mma`s
  float values[2 * kValueSteps][4] = {};  // Rows 8 to 15 are idle.

  __device__ int split_end(int index) const {
    unsigned keys = in.keys_seen(split.token);
    return position + 1 - index * (keys / split.count) - min(index, keys % split.count);
  }

  // Whether this block takes the token's own key and value from its projections.
  __device__ bool stores() const {
    return split.index == 0 && in.stored_heads;
  }

  // The block's turns are its key, its value, and then its queries.
  __device__ int head_of(int turn) const {
    if (turn < 2) return stores() ? in.heads + turn * in.kv_heads + kv_head : INT32_MAX;
    return turn - 2 < heads ? first_head + turn - 2 : INT32_MAX;
  }

  __device__ void store_turn(unsigned turn, unsigned column, const float (&quad)[4]) const {
    if (turn >= 2) {
      return store_quad(reinterpret_cast<bf16 *>(shared.queries.row(turn - 2)), turn - 2, column,
                        quad);
    }
    store_quad(reinterpret_cast<Item *>(ring.halves[turn].row(ring.last_key)),
               swizzle_at<kSize, Item>(position), column, quad);
  }

  __device__ static unsigned turn_of(int round) {
    return (round * kThreads + threadIdx.x) / HeadRope::kTeam;
  }

  // The small loads go first, or they would queue behind the ring's.
  __device__ void prepare() {
    ring.prepare();
    for (int i = threadIdx.x; i < kHeads * kSize / 8; i += kThreads) shared.queries.chunks[i] = {};
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      rotation.choose(turns[round], head_of(turn_of(round)));
      materialize(turns[round].source);
    }
    if (split.index == 0 && lane / 4 < heads) softmax.add_sink(in, first_head + lane / 4);
    ring.fill();
    find_own_chunk();
    materialize(output), materialize(own_to), materialize(key_origin), materialize(value_origin);
    materialize(merger.outgoing), materialize(merger.incoming), materialize(merger.quad),
        materialize(merger.end);
  }

  __device__ void rotate() {
#pragma unroll
    for (auto &head : turns) rotation.load(head);
    ring.await_first_stage();  // It writes to the own key's place too.
    float factors[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; round++) factors[round] = rotation.factor_of(turns[round]);
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      rotation.finish(turns[round], factors[round], [&](unsigned column, const float (&quad)[4]) {
        store_turn(turn_of(round), column, quad);
      });
    }
    if (2 * ring.stages > in.slots) publish_shared();  // Copies will overwrite them.
    __syncthreads();
  }

  __device__ void find_own_chunk() {
    unsigned of_values = threadIdx.x / Half::kChunks, chunk = threadIdx.x % Half::kChunks;
    if (!stores() || of_values > 1 || chunk * kChunkItems<Item> >= in.head_size) return;
    int half = in.half_of(__ldg(ring.table + position / PAGE_TOKENS), kv_head, of_values);
    own_from = ring.halves[of_values].at(ring.last_key, chunk, ring.phase);
    own_to = reinterpret_cast<uint4 *>(in.cached<Item>(half, position % PAGE_TOKENS)) +
             (chunk ^ cache_swizzle_at<kSize, Item>(in, position));
  }

  __device__ void load_queries() {
#pragma unroll
    for (int step = 0; step < kKeySteps; step += 2) {
      unsigned chunk = 2 * (warp % kParts * kKeySteps + step) + lane / 8;
      load_matrices<false>(queries[step / 2], shared.queries.at(lane % 8, chunk));
    }
  }

  // Keys are the rows of this product, and heads its columns.
  __device__ void score(Half &half, int last_key) {
    constexpr int kChains = 4 / kWarpTiles;  // of dependent products, for each tile
    float sums[kWarpTiles][kChains][4] = {};
#pragma unroll
    for (int i = 0; i < kKeySteps * kWarpTiles; i++) {
      int step = i / kWarpTiles, tile = i % kWarpTiles;
      uint32_t keys[4];
      half.template load<false>(keys, key_origin, tile, step);
      const uint32_t *query = &queries[step / 2][step % 2 * 2];
      mma(sums[tile][step % kChains], keys, query[0], query[1]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; i++) {
      int tile = first_tile + i / 2, key = 16 * tile + lane / 4;
      float2 pair = {};
#pragma unroll
      for (auto &chain : sums[i / 2]) pair.x += chain[i % 2], pair.y += chain[i % 2 + 2];
      shared.scores[warp % kParts][tile][2 * (lane % 4) + i % 2][lane / 4] = {
          key > last_key ? -INFINITY : pair.x, key + 8 > last_key ? -INFINITY : pair.y};
    }
  }

  // Every warp weighs all the scores, and so none waits for another.
  __device__ void weigh(uint32_t (&weights)[kTiles][4]) {
    float scores[kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kParts * kTiles; i++) {
      float4 part = reinterpret_cast<float4 *>(shared.scores[i / kTiles][i % kTiles])[lane];
      float *sum = scores[i % kTiles];
      if (i >= kTiles) part = {part.x + sum[0], part.y + sum[1], part.z + sum[2], part.w + sum[3]};
      memcpy(sum, &part, sizeof part);
    }
    float decay = softmax.weigh<4 * kTiles>([&](int i) -> float & { return scores[i / 4][i % 4]; });
#pragma unroll
    for (auto &tile : values) tile[0] *= decay, tile[1] *= decay;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) {
      weights[tile][0] = pack_pair(scores[tile][0], scores[tile][2]);
      weights[tile][2] = pack_pair(scores[tile][1], scores[tile][3]);
      weights[tile][1] = weights[tile][3] = 0;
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

  __device__ void attend() {
    for (int stage = 1, last_key = ring.last_key;; stage++, last_key = kKeys) {
      score(ring.await_oldest(), last_key);
      ring.replace_oldest();
      uint32_t weights[kTiles][4];
      weigh(weights);
      add_values(ring.await_oldest(), weights);
      if (stage == ring.stages) return;
      ring.replace_oldest();
    }
  }

  // Each four quads are 16 columns of a head, of which a quad has two pairs, 8 apart.
  __device__ void deliver(unsigned quad, QuadSums all) const {
    float factor = __fdividef(1, all.weight);
    unsigned column = quad % (kSize / 4) / 4 * 16 + quad % 4 * 2;
    auto *to = reinterpret_cast<uint32_t *>(output + quad / (kSize / 4) * in.head_size + column);
    for (int i : {0, 1}) {
      uint32_t pair = pack_pair(all.sums[2 * i] * factor, all.sums[2 * i + 1] * factor);
      if (column + 8 * i < in.head_size) to[4 * i] = pair;
    }
  }

  template <class Take>
  __device__ void hand_over(Take take) const {
    float weight = softmax.total();
    if (lane / 4 >= heads) return;
#pragma unroll
    for (int step = 0; step < kValueSteps; step++) {
      const float *low = values[2 * step], *high = values[2 * step + 1];
      take(lane / 4 * (kSize / 4) + 4 * (first_value_step + step) + lane % 4,
           QuadSums{{low[0], low[1], high[0], high[1]}, weight});
    }
  }

  __device__ void finish() {
    auto to_output = [&](unsigned quad, QuadSums all) { deliver(quad, all); };
    if (split.count == 1) return hand_over(to_output);
    hand_over([&](unsigned quad, QuadSums part) { merger.send(quad, part, softmax.highest); });
    merger.collect(to_output);
  }

  __device__ void run() {
    prepare();
    await_inputs();
    rotate();
    load_queries();
    if (own_to) *own_to = *own_from;
    attend();
    finish();
  }
};

template <class Shape>
__global__ __maxnreg__(160) void decode_kernel(const __grid_constant__ DecodeArguments in) {
  extern __shared__ __align__(128) uint4 shared_memory[];
  let_next_kernel_start();
  Split split = find_split<Shape::kKeys>(in);
  if (split.token >= in.count) return;
  Shape{in, *reinterpret_cast<typename Shape::Shared *>(shared_memory), split, warp_index()}.run();
}

template <int kSize, class Item>
void launch_decode(Planner &planner, DecodeArguments in) {
  using Shape = DecodeBlock<kSize, Item>;
  int most_stages = MIN(kSplitLimit, (in.window - 1) / Shape::kKeys + 1);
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
  planner.launch(decode_kernel<Shape>, {blocks, kThreads, shared_bytes}, in);
}

}  // namespace

PartialResult *decode_buffer(Planner &planner, const AttentionArguments &in) {
  size_t count = 0;
  with_cache_shape(in, [&]<int kSize, class Item> {
    count = 2 * planner.multiprocessors * DecodeBlock<kSize, Item>::kQuads;
  });
  return planner.buffer<PartialResult>(Buffer::kSplitKvPartials, count);
}

void attend_decode(Planner &planner, const AttentionArguments &common, int count,
                   PartialResult *partials) {
  DecodeArguments in = {common, count, common.kv_heads * DIVIDE_UP(common.group, kHeads)};
  in.split_kv_partials = partials;
  with_cache_shape(in, [&]<int kSize, class Item> { launch_decode<kSize, Item>(planner, in); });
}
