// The norms after a latent layer's first product, and the store into the cache (latent_store_op).
//
// A row has three blocks: for its latent and rotated key, its low-rank query, and the indexer's
// key. A thread takes quads of columns, and has their weights and angles before it waits.
#include "cuda/latent/arguments.cuh"

namespace {

constexpr int kThreads = 256;

struct StoreArguments : LatentArguments {
  latent_store_op op;
  int query_rank;
  int index_size;
  bool interleaved, index_interleaved;
  const float *query_norm, *latent_norm, *index_norm, *index_bias;
  float epsilon, index_epsilon;
};

// Waits for the inputs, and calls `meanwhile` once its own loads are under way.
template <int kLimit, class Meanwhile>
__device__ void normalize(const StoreArguments &in, const float *from, const float *norm, int size,
                          bf16 *to, Meanwhile meanwhile) {
  constexpr int kQuads = DIVIDE_UP(kLimit, 4 * kThreads);
  __shared__ float partials[kWarp];
  auto column_of = [](int i) { return 4 * (i * kThreads + int(threadIdx.x)); };
  float4 weights[kQuads], values[kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; i++) weights[i] = quad_or_zeros(norm, column_of(i), size);
  await_inputs();
#pragma unroll
  for (int i = 0; i < kQuads; i++) values[i] = quad_or_zeros(from, column_of(i), size);
  meanwhile();
  float squares = 0;
#pragma unroll
  for (float4 quad : values) squares += dot(quad, quad);
  float factor = rsqrtf(__fdividef(block_sum(squares, partials), size) + in.epsilon);
#pragma unroll
  for (int i = 0; i < kQuads; i++) {
    if (column_of(i) < size) store_quad(to + column_of(i), values[i] * factor * weights[i]);
  }
}

__device__ void store_key(const StoreArguments &in, int row, int position, bf16 *entry) {
  const float *from = row_of(in.op.keys, row);
  QuadTurn turn(in, in.interleaved, position, 4 * (kThreads - 1 - threadIdx.x));
  normalize<kLatentLimit>(in, from, in.latent_norm, in.latent_size, entry, [&] {
    if (turn.column >= in.rope_size) return;
    store_quad(entry + in.latent_size + turn.column, turn.of(from + in.latent_size, in.rope_size));
  });
}

// One warp does this.
__device__ void store_index_key(const StoreArguments &in, int row, int position, bf16 *key) {
  __shared__ float4 normalized[kIndexSizeLimit / 4];
  int column = 4 * lane_index(), size = in.index_size;
  QuadTurn turn(in, in.index_interleaved, position, column);
  float4 weights = quad_or_zeros(in.index_norm, column, size);
  float4 bias = quad_or_zeros(in.index_bias, column, size);
  await_inputs();
  float4 values = quad_or_zeros(row_of(in.op.index_key, row), column, size);
  float shift = -lane_sum(values.x + values.y + values.z + values.w) / size;
  if (column < size) values = values + float4{shift, shift, shift, shift};
  float factor = rsqrtf(lane_sum(dot(values, values)) / size + in.index_epsilon);
  normalized[lane_index()] = values * factor * weights + bias;
  __syncwarp();
  if (column < size) store_quad(key + column, turn.of(&normalized->x, size));
}

__global__ __launch_bounds__(kThreads) void store_kernel(
    const __grid_constant__ StoreArguments in) {
  let_next_kernel_start();
  int row = blockIdx.x, position = in.tokens[row].position;
  if (blockIdx.y == 1) {
    bf16 *to = reinterpret_cast<bf16 *>(in.op.normalized) + ptrdiff_t{row} * in.query_rank;
    if (!in.query_rank || !in.op.normalized) return;
    return normalize<kQueryRankLimit>(in, row_of(in.op.low_rank, row), in.query_norm, in.query_rank,
                                      to, [] {});
  }
  if (!latent_holds(in.rank, in.ranks, position)) return await_inputs();
  bf16 *entry = in.entry(latent_place(in.ranks, in.table_of(row), position));
  if (blockIdx.y == 0) {
    store_key(in, row, position, entry);
  } else if (warp_index() == 0) {
    store_index_key(in, row, position, entry + in.latent_size + in.rope_size);
  }
}

}  // namespace

LatentArguments latent_arguments(Planner &planner, const latent_layer &layer) {
  const latent_spec &spec = *layer.spec;
  const struct {
    const char *name;
    int size, unit, limit;
  } sizes[] = {
      {"latent", spec.latent_size, 8, kLatentLimit},
      {"rotated part of a head", spec.rope.size, 8, kRopeLimit},
      {"unrotated part of a head", spec.plain_size, 8, kPlainLimit},
      {"value", spec.value_size, 8, kLatentLimit},
      {"low-rank query", spec.query_rank, 8, kQueryRankLimit},
      {"indexer's key", spec.indexer.size, 8, kIndexSizeLimit},
      {"indexer's number of heads", spec.indexer.heads, 1, kIndexHeadLimit},
      {"indexer's top-k", spec.indexer.top_k, 1, kTopKLimit},
  };
  for (auto [name, size, unit, limit] : sizes) {
    if (size % unit == 0 && size <= limit) continue;
    planner.note(
        failure(STATUS_UNIMPLEMENTED,
                "a GPU needs latent attention's %s to be a multiple of %d, up to %d, not %d", name,
                unit, limit, size));
  }
  return {.tokens = layer.batch->tokens,
          .pages = layer.batch->pages,
          .pool = layer.pool,
          .rows = layer.batch->token_count,
          .cache = reinterpret_cast<bf16 *>(layer.cache),
          .entry_size = latent_entry_size(&spec),
          .latent_size = spec.latent_size,
          .rope_size = spec.rope.size,
          .rank = spec.rank,
          .ranks = spec.ranks,
          .page_slots = latent_page_slots(spec.ranks),
          .page_tokens = (PAGE_TOKENS + spec.ranks - 1 - spec.rank) / spec.ranks,
          .frequencies = placed_or_null(spec.rope.frequencies),
          .rope_scale = spec.rope.scale};
}

void plan_latent_store(Planner &planner, const latent_store_op &op) {
  const latent_spec &spec = *op.layer.spec;
  const indexer_spec &indexer = spec.indexer;
  StoreArguments in = {latent_arguments(planner, op.layer),
                       op,
                       spec.query_rank,
                       indexer.size,
                       spec.interleaved,
                       indexer.interleaved,
                       placed_or_null(spec.query_norm),
                       placed_or_null(spec.latent_norm),
                       placed_or_null(indexer.key_norm),
                       placed_or_null(indexer.key_bias),
                       spec.epsilon,
                       indexer.epsilon};
  planner.launch(store_kernel, {dim3(in.rows, indexer.heads ? 3 : 2), kThreads}, in);
}
