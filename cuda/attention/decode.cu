// All of attention for sequences that bring one token, in one kernel.
//
// Earlier steps wrote all keys but the token's own, so the ring (decode_pipeline.cuh) fills before
// the block waits for the QKV projection. The token's own key and value go straight from RoPE into
// split 0's first stage.
#include "cuda/attention/decode_block.cuh"
#include "cuda/attention/rope.cuh"

namespace {

template <int kSize, class Item>
struct OneRowBlock : DecodeBlock<kSize, Item, 1> {
  using Block = DecodeBlock<kSize, Item, 1>;
  using Block::in, Block::shared, Block::split, Block::lane, Block::kv_head, Block::position,
      Block::ring, Block::merger, Block::kQueries;
  using Half = Block::Half;
  using HeadRope = Rope<kSize>;
  static constexpr int kRounds = DIVIDE_UP((2 + kQueries) * HeadRope::kTeam, kDecodeThreads);

  int first_head = kv_head * in.group + this->first_query;
  bf16 *output = in.output + (size_t(split.sequence) * in.heads + first_head) * in.head_size;
  HeadRope rotation{in, split.sequence, position};
  HeadRope::Head turns[kRounds];
  const uint4 *own_from = nullptr;  // a chunk of the own key or value, to pass on to the cache
  uint4 *own_to = nullptr;

  // Whether this block takes the token's own key and value from its projections.
  __device__ bool stores() const {
    return split.index == 0 && in.stored_heads;
  }

  // The heads that the block normalizes and rotates, one in each *turn*: its key, its value, and
  // then its queries.
  __device__ int head_of(int turn) const {
    if (turn < 2) return stores() ? in.heads + turn * in.kv_heads + kv_head : INT32_MAX;
    return turn - 2 < this->query_count ? first_head + turn - 2 : INT32_MAX;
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
    return (round * kDecodeThreads + threadIdx.x) / HeadRope::kTeam;
  }

  // The small loads go first, or they would queue behind the ring's.
  __device__ void prepare() {
    ring.prepare();
    for (int i = threadIdx.x; i < kQueries * kSize / 8; i += kDecodeThreads)
      shared.queries.chunks[i] = {};
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      rotation.choose(turns[round], head_of(turn_of(round)));
      materialize(turns[round].source);
    }
    if (split.index == 0 && lane / 4 < this->query_count)
      this->softmax[0].add_sink(in, first_head + lane / 4);
    ring.fill();
    find_own_chunk();
    materialize(output), materialize(own_to), materialize(this->key_origin),
        materialize(this->value_origin);
    materialize(merger.outgoing), materialize(merger.incoming), materialize(merger.quad),
        materialize(merger.end);
  }

  __device__ void rotate() {
#pragma unroll
    for (auto &head : turns) rotation.load(head);
    ring.await_first_stage();  // Its copies write to the place of the token's own key too.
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
    own_to = reinterpret_cast<uint4 *>(in.template cached<Item>(half, position % PAGE_TOKENS)) +
             (chunk ^ cache_swizzle_at<kSize, Item>(in, position));
  }

  __device__ void run() {
    prepare();
    await_inputs();
    rotate();
    this->load_queries();
    if (own_to) *own_to = *own_from;
    this->attend([](int, int, int, int) { return true; });
    this->finish([&](unsigned query) { return output + query * in.head_size; });
  }
};

template <class Shape>
__global__ __maxnreg__(160) void decode_kernel(const __grid_constant__ DecodeArguments in) {
  run_decode_block<Shape>(in);
}

}  // namespace

uint4 *decode_buffer(Planner &planner, const AttentionArguments &in) {
  size_t count = 0;
  with_cache_shape(in, [&]<int kSize, class Item> {
    count = 2 * planner.multiprocessors * DecodeBlock<kSize, Item, 2>::kQuads;
  });
  return planner.buffer<PartialResult>(Buffer::kPartials, count);
}

void attend_decode(Planner &planner, const AttentionArguments &common, int count, uint4 *partials) {
  DecodeArguments in = {common, count, 1, 0, partials};
  with_cache_shape(in, [&]<int kSize, class Item> {
    using Shape = OneRowBlock<kSize, Item>;
    launch_decode<Shape>(planner, decode_kernel<Shape>, in);
  });
}
