// The indexer's choice of tokens: among one rank's (latent_index_op), and then among all ranks'
// candidates (latent_choose_op). In both kernels a block takes a row.
#include "cuda/latent/index_scores.cuh"

namespace {
// A block finds exactly the best `wanted` of a list of scores, by radix selection. Of equal scores
// the one at the lower position is the better.

constexpr int kTopKThreads = 1024;

struct TopK {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kHeld = 16 << 10;  // Later scores are read again in each pass.
  static_assert(kBins == 2 * kTopKThreads && kTopKLimit <= kBins);

  // The least key that passes, how many are wanted of those that equal it, and whether that is all.
  struct Cut {
    uint32_t key;
    int wanted;
    bool is_clean;
  };

  uint32_t held[kHeld];
  union {
    int bins[kBins];
    int kept[kBins];  // the indices that `keep` leaves
  };
  int warp_sums[kWarp];
  Cut found;

  // The sum of `own` over the warps before this one, and over all.
  __device__ int2 sum_warps(int own) {
    if (lane_index() == kWarp - 1) warp_sums[threadIdx.x / kWarp] = own;
    __syncthreads();
    int sum = warp_sums[lane_index()];
    return {__reduce_add_sync(kAllLanes, lane_index() < threadIdx.x / kWarp ? sum : 0),
            __reduce_add_sync(kAllLanes, sum)};
  }

  // `wanted` is from 1 to `count`. It stops at the first digit that makes a clean cut.
  template <class KeyOf>
  __device__ Cut find_cut(int count, int wanted, KeyOf key_of) {
    Cut cut = {0, wanted, false};
    int high_bin = kBins - 1 - 2 * threadIdx.x;
    uint32_t known = 0;
    for (int shift = 32 - kDigitBits; !cut.is_clean && ~known; shift = max(0, shift - kDigitBits)) {
      bins[high_bin] = bins[high_bin - 1] = 0;
      __syncthreads();
#pragma unroll 4
      for (int i = threadIdx.x; i < count; i += kTopKThreads) {
        uint32_t key = key_of(i);
        if ((key & known) == cut.key) atomicAdd(&bins[(key >> shift) % kBins], 1);
      }
      __syncthreads();
      int high = bins[high_bin], low = bins[high_bin - 1], through = high + low;
      for (int step = 1; step < kWarp; step *= 2) {
        int earlier = __shfl_up_sync(kAllLanes, through, step);
        if (lane_index() >= step) through += earlier;
      }
      int left = cut.wanted - (sum_warps(through).x + through - high - low);
      if (left > 0 && left <= high + low) {
        bool is_low = left > high;
        if (is_low) left -= high;
        found = {cut.key | uint32_t(high_bin - is_low) << shift, left,
                 left == (is_low ? low : high)};
      }
      __syncthreads();
      cut = found;
      known = ~0U << shift;
    }
    return cut;
  }

  // Leaves in `kept`, in order, those of the `count` indices from `first` on that pass, and returns
  // their number. At most kBins may pass.
  template <class Passes>
  __device__ int keep(int first, int count, Passes passes) {
    int share = ROUND_UP(DIVIDE_UP(count, kTopKThreads / kWarp), kWarp);
    int begin = first + warp_index() * share, end = min(begin + share, first + count), own = 0;
#pragma unroll 4
    for (int i = begin + lane_index(); i < end; i += kWarp) own += passes(i);
    auto [before, total] = sum_warps(__reduce_add_sync(kAllLanes, own));
    for (int i = begin; i < end; i += kWarp) {
      bool passed = i + lane_index() < end && passes(i + lane_index());
      unsigned lanes = __ballot_sync(kAllLanes, passed);
      if (passed) kept[before + __popc(lanes & ((1U << lane_index()) - 1))] = i + lane_index();
      before += __popc(lanes);
    }
    __syncthreads();
    return total;
  }

  // As `keep`, for those of `own` that are among the best of all `count`. read_key(i) is a score's
  // `sort_key`. Positions must differ, and are read only to break a tie.
  template <class ReadKey, class PositionOf>
  __device__ int keep_best(int count, int wanted, index_range own, ReadKey read_key,
                           PositionOf position_of) {
    constexpr int kLoads = kHeld / kTopKThreads;
    uint32_t first_keys[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; i++) {
      int index = i * kTopKThreads + threadIdx.x;
      first_keys[i] = index < count ? read_key(index) : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; i++) held[i * kTopKThreads + threadIdx.x] = first_keys[i];
    auto key_of = [&](int i) { return i < kHeld ? held[i] : read_key(i); };
    Cut cut = find_cut(count, wanted, key_of), tie = {};
    auto tie_key_of = [&](int i) { return key_of(i) == cut.key ? ~uint32_t(position_of(i)) : 0; };
    if (!cut.is_clean) tie = find_cut(count, cut.wanted, tie_key_of);
    return keep(own.first, own.count, [&](int i) {
      uint32_t key = key_of(i);
      return key > cut.key || (key == cut.key && (cut.is_clean || tie_key_of(i) >= tie.key));
    });
  }
};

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

void old_plan_latent_index(Planner &planner, const latent_index_op &op) {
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

void old_plan_latent_choose(Planner &planner, const latent_choose_op &op) {
  uint32_t top_k = op.layer.spec->indexer.top_k;
  ChooseArguments in = {latent_arguments(planner, op.layer),
                        reinterpret_cast<const uint8_t *>(op.candidates),
                        op.rank_bytes,
                        int(top_k),
                        DIVIDE_UP(1U << 31, top_k),
                        op.chosen};
  planner.launch(choose_kernel, {in.rows, kTopKThreads, sizeof(TopK)}, in);
}
