// Latent attention (latent_attend_op): the choice of kernels, and the merging of splits.
#include "cuda/latent/attend.cuh"

namespace {

constexpr int kMergeThreads = 256;
constexpr int kLaneSplits = 10;  // that a lane loads at once

// Merges the splits' results. The grid is the attention kernel's, repeated along y. The blocks of
// each split merge a share of the tile's chunks of 8 columns. A chunk gets enough lanes that each
// loads its splits in one batch.
template <int kTileSize>
__global__ __maxnreg__(88) void merge_kernel(const __grid_constant__ AttendArguments in) {
  let_next_kernel_start();
  QueryTile<kTileSize> queries{in};
  const Split &split = queries.split;
  if (queries.count <= 0 || split.count == 1) return stay_idle();
  int lane_bits = min(5, 32 - __clz((split.count - 1) / kLaneSplits));
  int warp_chunks = kWarp >> lane_bits, first_split = lane_index() / warp_chunks;
  int own_splits = (split.count - first_split + (1 << lane_bits) - 1) >> lane_bits;
  int chunks = in.latent_size / 8, all = queries.count * chunks;
  int share = ROUND_UP(DIVIDE_UP(all, split.count), 2), end = min(all, (split.index + 1) * share);
  int first =
      split.index * share + (blockIdx.y * kMergeThreads / kWarp + warp_index()) * warp_chunks;
  if (first >= end) return stay_idle();
  for (; first < end; first += gridDim.y * kMergeThreads >> lane_bits) {
    int own = first + lane_index() % warp_chunks, query = own / chunks, chunk = own % chunks;
    uint8_t *result = queries.whole_result(query);
    const uint8_t *parts = queries.split_result(first_split, query);
    materialize(result), materialize(parts);
    await_inputs();
    MergedChunk merged;
    merged.add<kLaneSplits>(parts, kTileSize * queries.result_bytes() << lane_bits,
                            own < end ? own_splits : 0, in.latent_size, chunk);
    merged.add_lanes(warp_chunks);
    if (own >= end || first_split > 0) continue;
    reinterpret_cast<uint4 *>(result)[chunk] = merged.mean();
    if (chunk == 0) *logarithm_of(result, in.latent_size) = merged.logarithm();
  }
}

// For `in.count` sequences of up to `rows`.
void attend_sequences(Planner &planner, AttendArguments in, int rows) {
  // Sparse attention for few rows is so little work that the `mma` kernel's earlier start wins.
  constexpr int kLeastListedTiles = 16;
  int queries = rows * in.heads;
  bool few = in.chosen.places && in.count * queries < kLeastListedTiles * kWgmmaTileSize;
  bool wide = planner.hopper && queries > kMmaTileSize && !few;
  in.tile_size = wide ? kWgmmaTileSize : kMmaTileSize;
  in.teams = DIVIDE_UP(queries, in.tile_size);
  in.read_once = in.teams == 1 && in.count <= planner.multiprocessors;
  in.most_splits = planner.multiprocessors;
  bool fills_card = in.chosen.places && in.count * in.teams >= planner.multiprocessors;
  in.shares = fills_card ? 1 : MAX(1, planner.multiprocessors / in.teams);
  int blocks = (in.count + in.shares - 1) * in.teams;
  wide ? attend_with_wgmma(planner, in, blocks) : attend_with_mma(planner, in, blocks);
  if (in.shares == 1) return;
  // Two splits need the most threads, one for each of half of the tile's chunks.
  int threads = MIN(queries, in.tile_size) * in.latent_size / 16;
  planner.launch(
      wide ? merge_kernel<kWgmmaTileSize> : merge_kernel<kMmaTileSize>,
      {dim3(blocks, in.count == 1 ? 1 : DIVIDE_UP(threads, kMergeThreads)), kMergeThreads}, in);
}

}  // namespace

void plan_latent_attend(Planner &planner, const latent_attend_op &op) {
  const latent_spec &spec = *op.layer.spec;
  const batch &work = *op.layer.batch;
  size_t split_bytes = 2 * planner.multiprocessors * kWgmmaTileSize *
                       latent_result_bytes(spec.latent_size, sizeof(bf16));
  AttendArguments in = {latent_arguments(planner, op.layer),
                        spec.ranks * spec.head_places,
                        spec.head_places,
                        reinterpret_cast<const uint8_t *>(op.absorbed),
                        op.rank_bytes,
                        op.chosen,
                        spec.indexer.top_k,
                        static_cast<uint8_t *>(op.results),
                        planner.buffer<uint8_t>(Buffer::kLatentParts, split_bytes)};
  in.count = op.chosen.places ? work.token_count : work.decode_count;
  if (in.count) attend_sequences(planner, in, 1);
  if (in.count == work.token_count) return;
  in.query_blocks = work.query_blocks, in.count = work.query_block_count;
  attend_sequences(planner, in, work.longest_query_block);
}
