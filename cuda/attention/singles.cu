// All of attention for sequences that bring one token, in one kernel.
//
// A block takes up to eight query heads of one KV head, and one split of the context. It walks
// back through the split in stages, whose keys and values pass through a ring in shared memory.
// Warps share out a stage's keys to score them, and then the columns to weigh the values.
//
// Earlier steps wrote all keys but the token's own, so the ring fills before the block waits for
// the projections. The own key and value are the last of split 0's first stage, and go there
// straight from the rotation.
#include "cuda/attention/cache.cuh"
#include "cuda/attention/rotation.cuh"
#include "cuda/attention/splits.cuh"

namespace {

// Has the compiler work these out now, rather than after the wait, where time is dear.
template <class Value>
__device__ void settle(Value &value) {
  if constexpr (sizeof value == sizeof(uint64_t)) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kHeads = 8;
constexpr int kRingBytes = 64 << 10;
constexpr int kAheadBytes = 8 << 20;  // for the whole grid: a part of L2

template <int kSize, class Item>
struct Single {
  static constexpr int kKeys = kSize == 64 ? 128 : kSize == 512 ? 32 : 64;  // of a stage
  static constexpr int kTiles = kKeys / 16;
  static constexpr int kParts = MAX(1, kWarps / kTiles);  // of the columns, where tiles are few
  static constexpr int kWarpTiles = kTiles * kParts / kWarps;
  static constexpr int kKeySteps = kSize / 16 / kParts;
  static constexpr int kValueSteps = kSize / 16 / kWarps;
  static constexpr int kWarpKeys = kKeys / kWarps;  // that a warp fetches, from at most two pages
  static constexpr int kPairs = kHeads * kSize / 2;
  static_assert(kWarpKeys <= PAGE_TOKENS);

  using Half = Slab<kSize, Item, kKeys>;
  using Turner = Rotation<kSize>;
  static constexpr int kStages = MIN(4, kRingBytes / 2 / sizeof(Half));
  static constexpr int kRounds = DIVIDE_UP((2 + kHeads) * Turner::kTeam, kThreads);

  struct Shared {
    Half ring[kStages][2];
    Slab<kSize, bf16, kHeads> queries;
    float2 scores[kParts][kTiles][kHeads][8];  // of keys i and i + 8
  };

  const SingleArguments &in;
  Shared &shared;
  Split split;
  const batch_token &token = in.tokens[split.token];
  unsigned lane = threadIdx.x % kWarp;
  unsigned warp = threadIdx.x / kWarp;
  int kv_head = split.team % in.kv_heads;
  int first_head = kv_head * in.group + split.team / in.kv_heads * kHeads;
  int heads = min(kHeads, (kv_head + 1) * in.group - first_head);

  // The split has the positions in [begin, end).
  int position = token.position;
  int end = split_end(split.index);
  int begin = split_end(split.index + 1);

  bf16 *output = in.output + (size_t(split.token) * in.heads + first_head) * in.head_size;
  Mail<kPairs, kSize <= 256 ? 8 : 16> mail{in.boxes + split.first_mailbox * kPairs, split.index,
                                           split.count, heads *(kSize / 2)};
  int next_pages[2];
  Softmax softmax;                        // of head lane / 4
  uint32_t queries[kKeySteps / 2][4];     // as the B of two `mma`s
  float values[2 * kValueSteps][4] = {};  // Rows 8 to 15 are idle.

  __device__ int split_end(int index) const {
    unsigned keys = in.keys_seen(split.token);
    return position + 1 - index * (keys / split.count) - min(index, keys % split.count);
  }

  __device__ int stage_start(int stage) const {
    return end - (stage + 1) * kKeys;
  }

  __device__ void look_up_pages(int stage) {
    int first = stage_start(stage) + warp * kWarpKeys;
    next_pages[0] = in.page_at(token, min(position, max(begin, first)));
    next_pages[1] = in.page_at(token, min(position, max(begin, first + kWarpKeys - 1)));
  }

  __device__ void fetch(int stage, bool of_values) {
    if (stage_start(stage) + kKeys > begin) {
      int first = stage_start(stage) + warp * kWarpKeys;
      int slot = first & (PAGE_TOKENS - 1);
      const Item *low = in.cached<Item>(in.half_of(next_pages[0], kv_head, of_values), slot);
      const Item *high =
          in.cached<Item>(in.half_of(next_pages[1], kv_head, of_values), slot - PAGE_TOKENS);
      shared.ring[unsigned(stage) % kStages][of_values].template fetch<kWarp, kWarpKeys>(
          warp * kWarpKeys, in.head_size, begin - first,
          [&](int i) { return i < PAGE_TOKENS - slot ? low : high; });
      if (of_values) look_up_pages(stage + 1);
    }
    close_copy_group();
  }

  __device__ void fetch_early() {
    look_up_pages(0);
#pragma unroll 1
    for (int half = 0; half < 2 * kStages; half++) fetch(half / 2, half % 2);
    int ahead = stage_start(kStages - 1) - 1 - threadIdx.x * PAGE_TOKENS;
    if (threadIdx.x < in.ahead_pages && ahead >= begin) {
      prefetch(in.cached<Item>(in.half_of(in.page_at(token, ahead), kv_head, false)),
               2 * PAGE_TOKENS * in.head_size * sizeof(Item));
    }
  }

  // The block's turns are its key, its value, and then its queries.
  __device__ int head_of(int turn) const {
    if (turn < 2) return split.index == 0 ? in.heads + turn * in.kv_heads + kv_head : INT32_MAX;
    return turn - 2 < heads ? first_head + turn - 2 : INT32_MAX;
  }

  __device__ void await_and_rotate() {
    Turner rotation(in, split.token, position);
    typename Turner::Head work[kRounds];
    auto turn_of = [](int round) { return (round * kThreads + threadIdx.x) / Turner::kTeam; };
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      rotation.choose(work[round], head_of(turn_of(round)));
      settle(work[round].source);
    }
    for (int i = threadIdx.x; i < kSize; i += kThreads) *shared.queries.at(i % 8, i / 8) = {};
    settle(output), settle(mail.outbox), settle(mail.inbox), settle(mail.pair), settle(mail.end);
    await_inputs();
#pragma unroll
    for (auto &head : work) rotation.load(head);
    await_copy_groups<2 * kStages - 2>();  // They write to the own key's place too.
    __syncthreads();
    float factors[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; round++) factors[round] = rotation.factor_of(work[round]);
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      unsigned turn = turn_of(round);
      rotation.finish(work[round], factors[round], [&](unsigned column, const float (&quad)[4]) {
        if (round > 0 || turn >= 2) return shared.queries.store(turn - 2, column, quad);
        shared.ring[0][turn].store(kKeys - 1, column, quad);
      });
    }
    __syncthreads();
  }

  // Where this thread puts a chunk of the own key or value in the cache, if anywhere.
  __device__ uint4 *find_own_chunk() const {
    unsigned of_values = threadIdx.x / Half::kChunks, chunk = threadIdx.x % Half::kChunks;
    if (split.index > 0 || of_values > 1 || chunk * kChunkItems<Item> >= in.head_size)
      return nullptr;
    int half = in.half_of(in.page_at(token, position), kv_head, of_values);
    return reinterpret_cast<uint4 *>(in.cached<Item>(half, position % PAGE_TOKENS)) + chunk;
  }

  __device__ void load_queries() {
#pragma unroll
    for (int step = 0; step < kKeySteps; step += 2) {
      load_matrices<false>(
          queries[step / 2],
          shared.queries.at(lane % 8, 2 * (warp % kParts * kKeySteps + step) + lane / 8));
    }
  }

  // Keys are the rows of this product, and heads its columns.
  __device__ void score(int stage) {
    constexpr int kChains = 4 / kWarpTiles;  // of dependent products, for each tile
    unsigned part = warp % kParts;
    unsigned first_tile = warp / kParts * kWarpTiles;
    float sums[kWarpTiles][kChains][4] = {};
#pragma unroll
    for (int i = 0; i < kKeySteps * kWarpTiles; i++) {
      int step = i / kWarpTiles, tile = i % kWarpTiles;
      uint32_t keys[4];
      shared.ring[unsigned(stage) % kStages][0].template load<false>(keys, first_tile + tile,
                                                                     part * kKeySteps + step);
      mma(sums[tile][step % kChains], keys, queries[step / 2][step % 2 * 2],
          queries[step / 2][step % 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; i++) {
      int tile = first_tile + i / 2;
      int key = stage_start(stage) + int(16 * tile + lane / 4);
      float2 pair = {key < begin ? -INFINITY : 0, key + 8 < begin ? -INFINITY : 0};
#pragma unroll
      for (auto &chain : sums[i / 2]) pair.x += chain[i % 2], pair.y += chain[i % 2 + 2];
      shared.scores[part][tile][2 * (lane % 4) + i % 2][lane / 4] = pair;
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

  __device__ void add_values(int stage, const uint32_t (&weights)[kTiles][4]) {
#pragma unroll
    for (int i = 0; i < kTiles * kValueSteps; i++) {
      int tile = i / kValueSteps, step = i % kValueSteps;
      uint32_t cached[4];
      shared.ring[unsigned(stage) % kStages][1].template load<true>(cached, tile,
                                                                    warp * kValueSteps + step);
      mma(values[2 * step], weights[tile], cached[0], cached[1]);
      mma(values[2 * step + 1], weights[tile], cached[2], cached[3]);
    }
  }

  __device__ void attend() {
    for (int stage = 0;; stage++) {
      score(stage);
      __syncthreads();
      fetch(stage + kStages, false);
      uint32_t weights[kTiles][4];
      weigh(weights);
      await_copy_groups<2 * kStages - 1>();
      __syncthreads();
      add_values(stage, weights);
      if (stage_start(stage) <= begin) return;
      __syncthreads();
      fetch(stage + kStages, true);
      await_copy_groups<2 * kStages - 1>();
      __syncthreads();
    }
  }

  __device__ void finish() {
    auto deliver = [&](unsigned head, unsigned column, Parcel parcel) {
      float factor = __fdividef(1, parcel.weight);
      uint32_t pair = pack_pair(parcel.first * factor, parcel.second * factor);
      auto *row = reinterpret_cast<uint32_t *>(output + head * in.head_size);
      if (column < in.head_size) row[column / 2] = pair;
    };
    float weight = softmax.total();
    unsigned head = lane / 4, column = warp * 16 * kValueSteps + 2 * (lane % 4);
    auto parcel_of = [&](int tile) {
      return Parcel{values[tile][0], values[tile][1], softmax.highest, weight};
    };
    if (split.count == 1) {
      if (head >= heads) return;
#pragma unroll
      for (int tile = 0; tile < 2 * kValueSteps; tile++)
        deliver(head, column + 8 * tile, parcel_of(tile));
      return;
    }
    Parcel *boxes = mail.outbox + (head * kSize + column) / 2;
#pragma unroll
    for (int tile = 0; tile < 2 * kValueSteps; tile++) {
      if (head < heads) post(boxes + 4 * tile, parcel_of(tile));
    }
    mail.collect(
        [&](unsigned pair, Parcel merged) { deliver(2 * pair / kSize, 2 * pair % kSize, merged); });
  }

  __device__ void run() {
    fetch_early();
    if (split.index == 0 && lane / 4 < heads) softmax.add_sink(in, first_head + lane / 4);
    uint4 *own = find_own_chunk();
    settle(own);
    await_and_rotate();
    load_queries();
    if (own)
      *own =
          *shared.ring[0][threadIdx.x / Half::kChunks].at(kKeys - 1, threadIdx.x % Half::kChunks);
    attend();
    finish();
  }
};

template <class Shape>
__global__ __maxnreg__(160) void singles_kernel(const __grid_constant__ SingleArguments in) {
  extern __shared__ __align__(128) uint4 shared_memory[];
  let_next_kernel_start();
  Split split = find_split<Shape::kKeys>(in);
  if (split.token >= in.count) return;
  Shape{in, *reinterpret_cast<typename Shape::Shared *>(shared_memory), split}.run();
}

// One token's blocks each get a multiprocessor. Those of a large batch pair up.
int wanted_blocks(const Gpu &gpu, int count) {
  return gpu.multiprocessors * (count < 8 ? 1 : 2);
}

template <int kSize, class Item>
void launch_singles(Gpu &gpu, SingleArguments in) {
  using Shape = Single<kSize, Item>;
  int most_splits = MIN(kSplitLimit, (in.window - 1) / Shape::kKeys + 1);
  int wanted = MIN(wanted_blocks(gpu, in.count) / in.teams, in.count * most_splits);
  in.shares = most_splits == 1 ? 1 : MAX(1, wanted);
  int blocks = (in.count + in.shares - 1) * in.teams;
  in.ahead_pages = kAheadBytes / blocks / (2 * PAGE_TOKENS * in.head_size * sizeof(Item));
  gpu.launch(singles_kernel<Shape>, {blocks, kThreads, sizeof(typename Shape::Shared)}, in);
}

}  // namespace

status reserve_singles(Gpu &gpu, int head_size) {
  int padded = ROUND_UP(head_size, head_size <= 128 ? 64 : 256);
  size_t boxes = 2 * wanted_blocks(gpu, INT32_MAX) * size_t(kHeads * padded / 2);
  TRY(gpu.allocate_array(boxes, &gpu.boxes));
  gpu.fill(&gpu, gpu.boxes, kEmptyByte, boxes * sizeof(Parcel));
  return ok();
}

void attend_singles(Gpu &gpu, const AttentionArguments &common, int count) {
  SingleArguments in = {common, count, common.kv_heads * DIVIDE_UP(common.group, kHeads)};
  in.boxes = gpu.boxes;
  with_cache_shape(in, [&]<int kSize, class Item> { launch_singles<kSize, Item>(gpu, in); });
}
