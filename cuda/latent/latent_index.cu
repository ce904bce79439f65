// The indexer's choice of tokens: among one rank's (latent_index_op), and then among all ranks'
// candidates (latent_choose_op). In both kernels a block takes a row.
#include "cuda/latent/index_scores.cuh"
#include "cuda/latent/top_k.cuh"

namespace {

// The most scores at a time. A larger step goes in several runs of rows.
constexpr size_t kScoreLimit = 32 << 20;

struct SelectArguments : IndexArguments {
  index_candidate *candidates;
  chosen_tokens chosen;
};

__global__ __maxnreg__(40) void select_kernel(const __grid_constant__ SelectArguments in) {
  __shared__ TopK best;
  __shared__ uint2 kept[kTopKLimit];  // Each is a key's number, and its score's `sort_key`.
  let_next_kernel_start();
  int row = in.first_row + blockIdx.x, keys = in.keys_of_row(row), count = 0;
  if (in.keeps_all(row)) return await_inputs();
  const int32_t *table = in.table_of(row);
  const float *scores = in.scores_of(row);
  best.init();
  materialize(scores);
  await_inputs();
  HeldKeys held(keys,
                [=](ThreadKeys &to, int start) { load_keys(to, scores + start, keys - start); });
  LastKept last = {sort_key(-INFINITY), uint32_t(keys - 1)};
  if (keys > in.top_k) last = best.find_last(held, in.top_k, [](int key) { return key; });
  held.pass([&](int start) {
    count +=
        best.keep<kThreadKeys>([&](int i) { return last.admits(held.keys[i], start + i * kWarp); },
                               [&](int i, int place) {
                                 kept[count + place] = {uint32_t(start + i * kWarp), held.keys[i]};
                               });
    __syncthreads();
  });
  for (int i = threadIdx.x; i < in.top_k; i += kTopKThreads) {
    ptrdiff_t at = ptrdiff_t{row} * in.top_k + i;
    if (in.ranks == 1) {
      in.chosen.places[at] = in.place_of(table, kept[i].x);
    } else if (i < count) {
      in.candidates[at] = {from_sort_key(kept[i].y), in.position_of(kept[i].x)};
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
  chosen_tokens chosen;
};

// The ranks' lists are read as one list, in which each is padded to kTopKLimit.
__global__ __maxnreg__(40) void choose_kernel(const __grid_constant__ ChooseArguments in) {
  constexpr int kOwn = kTopKLimit / kTopKThreads;
  __shared__ TopK best;
  let_next_kernel_start();
  int row = blockIdx.x;
  if (in.tokens[row].position < in.top_k) return await_inputs();
  const int32_t *table = in.table_of(row);
  auto candidate = [&](unsigned index) {
    const uint8_t *lists = in.candidates + index / kTopKLimit * in.rank_bytes;
    return reinterpret_cast<const index_candidate *>(lists) + ptrdiff_t{row} * in.top_k +
           index % kTopKLimit;
  };
  auto left_from = [&](unsigned index) {
    return index / kTopKLimit < in.ranks ? in.top_k - int(index % kTopKLimit) : 0;
  };
  auto load = [&](auto &keys, int start) { load_keys(keys, candidate(start), left_from(start)); };
  auto position_of = [&](int index) {
    return left_from(index) > 0 ? __ldcg(&candidate(index)->position) : NO_POSITION;
  };
  best.init();
  await_inputs();
  uint32_t keys[kOwn];
  int start = in.rank * kTopKLimit + own_start<kOwn>(), positions[kOwn], places[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; i++) positions[i] = position_of(start + i * kWarp);
  load(keys, start);
  HeldKeys held(in.ranks * kTopKLimit, load);
#pragma unroll
  for (int i = 0; i < kOwn; i++) places[i] = latent_place(in.ranks, table, max(positions[i], 0));
  LastKept last = best.find_last(held, in.top_k, position_of);
  int count = best.keep<kOwn>(
      [&](int i) { return last.admits(keys[i], positions[i]); },
      [&](int i, int at) { in.chosen.places[ptrdiff_t{row} * in.top_k + at] = places[i]; });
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
    planner.launch(select_kernel, {in.end_row - in.first_row, kTopKThreads},
                   {in, op.candidates, op.chosen});
  }
}

void plan_latent_choose(Planner &planner, const latent_choose_op &op) {
  ChooseArguments in = {latent_arguments(planner, op.layer),
                        reinterpret_cast<const uint8_t *>(op.candidates), op.rank_bytes,
                        op.layer.spec->indexer.top_k, op.chosen};
  planner.launch(choose_kernel, {in.rows, kTopKThreads}, in);
}
