// The indexer's choice of tokens: among one rank's (latent_index_op), and then among all ranks'
// candidates (latent_choose_op). In both kernels a block takes a row.
#include "cuda/latent/index_scores.cuh"
#include "cuda/latent/top_k.cuh"

namespace {

// Rows whose scores would take more go in turns.
constexpr size_t kScoreLimit = 32 << 20;

struct SelectArguments : IndexArguments {
  index_candidate *candidates;
  chosen_tokens chosen;
};

__global__ __maxnreg__(40) void select_kernel(const __grid_constant__ SelectArguments in) {
  let_next_kernel_start();
  TopK &best = *reinterpret_cast<TopK *>(dynamic_shared());
  int row = in.first_row + blockIdx.x, keys = in.keys_of_row(row), count = keys;
  const int32_t *table = in.table_of(row);
  const float *scores = in.keeps_all(row) ? nullptr : in.scores_of(row);
  await_inputs();
  bool selects = keys > in.top_k;
  if (selects) {
    count = best.keep_best(
        keys, in.top_k, {0, keys}, [&](int key) { return sort_key(__ldcg(scores + key)); },
        [](int key) { return key; });
  }
  for (int i = threadIdx.x; i < in.top_k; i += kTopKThreads) {
    int key = selects ? best.kept[i] : i;
    ptrdiff_t at = ptrdiff_t{row} * in.top_k + i;
    if (in.ranks == 1) {
      if (i < count) in.chosen.places[at] = in.place_of(table, key);
    } else if (i < count) {
      float score = selects && key < TopK::kHeld ? from_sort_key(best.held[key])
                    : scores                     ? __ldcg(scores + key)
                                                 : 0;
      in.candidates[at] = {score, in.position_of(key)};
    } else {
      in.candidates[at] = {-INFINITY, NO_POSITION};
    }
  }
  if (in.ranks == 1 && threadIdx.x == 0) in.chosen.counts[row] = count;
}

struct ChooseArguments : LatentArguments {
  const uint8_t *candidates;
  size_t rank_bytes;
  int top_k;
  uint32_t top_k_reciprocal;  // times 2^31, rounded up
  chosen_tokens chosen;
};

// A row that sees `top_k` tokens or more has at least as many candidates, so no filler is kept.
__global__ __maxnreg__(40) void choose_kernel(const __grid_constant__ ChooseArguments in) {
  let_next_kernel_start();
  TopK &best = *reinterpret_cast<TopK *>(dynamic_shared());
  int row = blockIdx.x, count = in.keys_of_row(row);
  const int32_t *table = in.table_of(row);
  bool selects = in.tokens[row].position >= in.top_k;
  auto candidate = [&](uint32_t i) {
    uint32_t rank = __umulhi(2 * i, in.top_k_reciprocal);
    auto *list = reinterpret_cast<const int2 *>(in.candidates + rank * in.rank_bytes);
    int2 words = __ldcg(list + ptrdiff_t{row} * in.top_k + (i - rank * in.top_k));
    return index_candidate{__int_as_float(words.x), words.y};
  };
  auto key_of = [&](int i) {
    index_candidate own = candidate(i);
    return own.position == NO_POSITION ? 0 : max(1U, sort_key(own.score));
  };
  await_inputs();
  if (selects) {
    count = best.keep_best(in.ranks * in.top_k, in.top_k, {in.rank * in.top_k, in.top_k}, key_of,
                           [&](int i) { return candidate(i).position; });
  }
  for (int i = threadIdx.x; i < count; i += kTopKThreads) {
    int position = selects ? candidate(best.kept[i]).position : in.position_of(i);
    in.chosen.places[ptrdiff_t{row} * in.top_k + i] =
        latent_place(in.ranks, table, max(position, 0));
  }
  if (threadIdx.x == 0) in.chosen.counts[row] = count;
}

}  // namespace

void plan_latent_index(Planner &planner, const latent_index_op &op) {
  const indexer_spec &indexer = op.layer.spec->indexer;
  IndexArguments in = {latent_arguments(planner, op.layer),
                       op.queries,
                       op.weights,
                       indexer.heads,
                       indexer.size,
                       indexer.top_k,
                       indexer.interleaved};
  in.stride = ROUND_UP(in.keys_before(op.context) + 1, kWarp);
  int turn_rows = MIN(size_t(in.rows), MAX(size_t{1}, kScoreLimit / in.stride));
  in.scores = planner.buffer<float>(Buffer::kIndexScores, size_t(turn_rows) * in.stride);
  for (; in.first_row < in.rows; in.first_row = in.end_row) {
    in.end_row = MIN(in.first_row + turn_rows, in.rows);
    plan_index_scores(planner, in, MAX(1, op.layer.batch->longest_query_block));
    planner.launch(select_kernel, {in.end_row - in.first_row, kTopKThreads, sizeof(TopK)},
                   {in, op.candidates, op.chosen});
  }
}

void plan_latent_choose(Planner &planner, const latent_choose_op &op) {
  uint32_t top_k = op.layer.spec->indexer.top_k;
  ChooseArguments in = {latent_arguments(planner, op.layer),
                        reinterpret_cast<const uint8_t *>(op.candidates),
                        op.rank_bytes,
                        int(top_k),
                        DIVIDE_UP(1U << 31, top_k),
                        op.chosen};
  planner.launch(choose_kernel, {in.rows, kTopKThreads, sizeof(TopK)}, in);
}
