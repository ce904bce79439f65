// Scoring and sampling (sample_op; the rules are in model/sampling/sampling.h).
//
// `scan_kernel` spreads a row over the whole GPU and sums up each chunk of it. `pick_kernel`
// combines those summaries, which settles scores, greedy choices and unfiltered samples. Filters
// come down to one threshold on the logit, found by radix selection, and a chunk whose best logit
// is below the threshold so far is never read. Top-p alone would have one block read the whole row
// many times, so `histogram_kernel` first places its threshold within a bin. Few draws depend on
// where in the bin it is.
#include <cfloat>

#include "cuda/candidate.cuh"
#include "cuda/plan/planner.cuh"
#include "cuda/threshold.cuh"

struct LogitChunk {
  float highest;    // of the model's own logits
  float weight;     // the sum of exp(logit - highest); NaN if a logit is not finite
  Candidate best;   // by adjusted logit
  Candidate drawn;  // by adjusted logit + temperature * noise
  float mass;       // for top-p alone: the chunk's probability over that of its best
};

struct MassHistogram {
  uint32_t bins[SCORE_BINS];  // by `score_bin`, in units of `Weigher`
  float total;                // the row's probability over that of its best
};

namespace {

constexpr int kLaneTokens = 8;
constexpr int kChunkTokens = kLaneTokens * kWarp;
constexpr int kScanThreads = 256;
constexpr int kPickThreads = 1024;
static_assert(SCORE_BINS == kPickThreads);
constexpr float kLowestFloor = -FLT_MAX;  // above the tokens that a mask drops, which may be most

struct SampleArguments {
  sample_op op;
  LogitChunk *chunks;
  int chunk_count;
  MassHistogram *histograms;  // NULL unless op.top_p_alone
};

// Probabilities as integers, whose sums don't depend on their order.
struct Weigher {
  static constexpr float kWhole = 0x1p31F;
  float best, temperature, total;

  __device__ uint32_t operator()(float logit) const {
    return __float2uint_rn(expf(relative_score(logit, best, temperature)) * (kWhole / total));
  }

  __device__ static uint32_t of_share(float share) {
    return max(__float2uint_ru(share * kWhole), 1U);
  }
};

__device__ Candidate block_best(Candidate own, Candidate (&partials)[kWarp]) {
  own = warp_best(own);
  if (lane_index() == 0) partials[threadIdx.x / kWarp] = own;
  __syncthreads();
  return warp_best(partials[lane_index()]);
}

struct Row {
  const sample_op &op;
  batch_output output;
  int vocabulary;
  int chunk_count;
  float *logits;
  LogitChunk *chunks;
  MassHistogram *histogram;  // NULL unless it draws by top-p alone

  __device__ Row(const SampleArguments &in, size_t index)
      : op(in.op),
        output(in.op.outputs[index]),
        vocabulary(in.op.vocabulary),
        chunk_count(in.chunk_count),
        logits(in.op.sums + index * vocabulary),
        chunks(in.chunks + index * chunk_count),
        histogram(in.histograms && draws() && uses_top_p_alone(&output.sampling, vocabulary)
                      ? in.histograms + index
                      : nullptr) {}

  __device__ bool draws() const {
    return output.target == SAMPLE && output.sampling.temperature > 0;
  }

  // Whether only the row's highest logit matters. Then scale and cap are applied to just a few
  // sums. That halves the time of 256 rows on an H200, but adds up to 4 us to that of one.
  __device__ bool wants_only_best() const {
    constexpr int kLeastRows = 8;
    return op.rows >= kLeastRows && output.target == SAMPLE && !draws() && !output.adjustments &&
           !output.top_count && output.ignores_logprob && op.logit_scale > 0;
  }

  __device__ float finished(float sum) const {
    return finish_logit(sum, op.logit_scale, op.logit_cap);
  }

  __device__ float adjusted(float logit, int token) const {
    return output.adjustments ? adjust_logit(&op, &output, logit, token) : logit;
  }

  __device__ float logit_of(Candidate which) const {
    return adjusted(logits[token_of(which)], token_of(which));
  }

  __device__ float score(float logit, float best) const {
    return relative_score(logit, best, output.sampling.temperature);
  }

  __device__ Candidate draw(float logit, int token) const {
    return to_candidate(draw_score(&output, logit, token), token);
  }

  // A lane's share of a chunk, with -infinity past the vocabulary.
  __device__ static int token_at(int chunk, int i) {
    return chunk * kChunkTokens + i * kWarp + lane_index();
  }
  __device__ void load(int chunk, float (&values)[kLaneTokens]) const {
#pragma unroll
    for (int i = 0; i < kLaneTokens; i++) {
      values[i] = token_at(chunk, i) < vocabulary ? logits[token_at(chunk, i)] : -INFINITY;
    }
  }

  __device__ float best_in(int chunk) const {
    return output.adjustments ? value_of(chunks[chunk].best) : chunks[chunk].highest;
  }

  // The block calls visit(adjusted logit, token) for each token that reaches `floor`, in the
  // chunks whose draws reach `rival`.
  template <class Visit>
  __device__ void for_each_token(float floor, Visit visit, Candidate rival = 0) const {
    for (int first = threadIdx.x / kWarp; first < chunk_count; first += kPickThreads) {
      int own = first + lane_index() * kWarp;
      unsigned wanted = __ballot_sync(
          kAllLanes, own < chunk_count && best_in(own) >= floor && chunks[own].drawn >= rival);
      for (; wanted; wanted &= wanted - 1) {
        int chunk = first + (__ffs(wanted) - 1) * kWarp;
        float values[kLaneTokens];
        load(chunk, values);
#pragma unroll
        for (int i = 0; i < kLaneTokens; i++) {
          int token = token_at(chunk, i);
          if (token >= vocabulary) continue;
          float logit = wants_only_best() ? finished(values[i]) : adjusted(values[i], token);
          if (logit >= floor) visit(logit, token);
        }
      }
    }
  }
};

// For a row that `wants_only_best`: `highest`, to within rounding, and whether all are finite.
__device__ LogitChunk skim(const Row &row, int chunk, const float (&sums)[kLaneTokens]) {
  float highest = -INFINITY;
  uint32_t largest = 0;  // of the magnitudes' bits, among which a NaN's are the greatest
#pragma unroll
  for (int i = 0; i < kLaneTokens; i++) {
    if (Row::token_at(chunk, i) >= row.vocabulary) continue;
    highest = fmaxf(highest, sums[i]);
    largest = max(largest, __float_as_uint(sums[i]) & INT32_MAX);
  }
  float extreme = row.finished(__uint_as_float(__reduce_max_sync(kAllLanes, largest)));
  return {row.finished(lane_max(highest)), isfinite(extreme) ? 1 : NAN};
}

// A warp takes a chunk, and leaves the model's logits in place of the sums.
__global__ __launch_bounds__(kScanThreads) void scan_kernel(
    const __grid_constant__ SampleArguments in) {
  let_next_kernel_start();
  Row row(in, blockIdx.y);
  int chunk = (blockIdx.x * kScanThreads + threadIdx.x) / kWarp;
  await_inputs();
  for (int bin = blockIdx.x * kScanThreads + threadIdx.x; row.histogram && bin < SCORE_BINS;
       bin += gridDim.x * kScanThreads) {
    row.histogram->bins[bin] = 0;
  }
  if (chunk >= row.chunk_count) return;

  float logits[kLaneTokens], adjusted[kLaneTokens];
  row.load(chunk, logits);
  if (row.wants_only_best()) {
    LogitChunk summary = skim(row, chunk, logits);
    if (lane_index() == 0) row.chunks[chunk] = summary;
    return;
  }
  LogitChunk summary = {.highest = -INFINITY};
#pragma unroll
  for (int i = 0; i < kLaneTokens; i++) {
    int token = Row::token_at(chunk, i);
    adjusted[i] = -INFINITY;
    if (token >= row.vocabulary) continue;
    row.logits[token] = logits[i] = row.finished(logits[i]);
    if (!isfinite(logits[i])) summary.weight = NAN;
    summary.highest = fmaxf(summary.highest, logits[i]);
    float logit = adjusted[i] = row.adjusted(logits[i], token);
    summary.best = max(summary.best, to_candidate(logit, token));
    if (row.draws()) summary.drawn = max(summary.drawn, row.draw(logit, token));
  }
  summary.highest = lane_max(summary.highest);
#pragma unroll
  for (float logit : logits) summary.weight += expf(logit - summary.highest);
  summary = {summary.highest, lane_sum(summary.weight), warp_best(summary.best),
             warp_best(summary.drawn)};
  if (row.histogram) {
#pragma unroll
    for (float logit : adjusted) summary.mass += expf(row.score(logit, value_of(summary.best)));
    summary.mass = lane_sum(summary.mass);
  }
  if (lane_index() == 0) row.chunks[chunk] = summary;
}

// A warp takes a chunk. Each block finds the row's best and total for itself, which saves a launch.
__global__ __launch_bounds__(kPickThreads) void histogram_kernel(
    const __grid_constant__ SampleArguments in) {
  __shared__ uint32_t bins[SCORE_BINS];
  __shared__ Candidate best_partials[kWarp];
  __shared__ float partials[kWarp];
  let_next_kernel_start();
  Row row(in, blockIdx.y);
  int own_chunk = (blockIdx.x * kPickThreads + threadIdx.x) / kWarp;
  bins[threadIdx.x] = 0;
  await_inputs();
  if (!row.histogram) return;

  float logits[kLaneTokens];
  row.load(own_chunk, logits);
  Candidate own_best = 0;
  for (int chunk = threadIdx.x; chunk < row.chunk_count; chunk += kPickThreads) {
    own_best = max(own_best, row.chunks[chunk].best);
  }
  float best = value_of(block_best(own_best, best_partials)), total = 0;
  for (int chunk = threadIdx.x; chunk < row.chunk_count; chunk += kPickThreads) {
    total += row.chunks[chunk].mass * expf(row.score(value_of(row.chunks[chunk].best), best));
  }
  Weigher weigh = {best, row.output.sampling.temperature, block_sum(total, partials)};
  if (blockIdx.x == 0 && threadIdx.x == 0) row.histogram->total = weigh.total;
#pragma unroll
  for (int i = 0; i < kLaneTokens; i++) {
    int token = Row::token_at(own_chunk, i);
    if (token >= row.vocabulary) continue;
    float logit = row.adjusted(logits[i], token);
    if (uint32_t weight = weigh(logit)) atomicAdd(&bins[score_bin(row.score(logit, best))], weight);
  }
  __syncthreads();
  if (bins[threadIdx.x]) atomicAdd(&row.histogram->bins[threadIdx.x], bins[threadIdx.x]);
}

// The k-th best of the chunks' bests is a floor for the k-th best of all.
__device__ float top_k_floor(const Row &row, int k) {
  return find_threshold(kLowestFloor, k, [&](float least, auto add) {
    for (int chunk = threadIdx.x; chunk < row.chunk_count; chunk += kPickThreads) {
      float best = row.best_in(chunk);
      if (best >= least) add(best, 1);
    }
  });
}

__device__ float top_k_threshold(const Row &row, int k) {
  return find_threshold(top_k_floor(row, k), k, [&](float least, auto add) {
    row.for_each_token(least, [&](float logit, int) { add(logit, 1); });
  });
}

// Top-p's threshold among the tokens that reach `floor`. `total` is as in MassHistogram.
__device__ float top_p_threshold(const Row &row, float floor, float best, float total) {
  const sampling &rules = row.output.sampling;
  Weigher weigh = {best, rules.temperature, total};
  return find_threshold(floor, Weigher::of_share(rules.top_p), [&](float least, auto add) {
    row.for_each_token(least, [&](float logit, int) { add(logit, weigh(logit)); });
  });
}

__device__ float total_from(const Row &row, float floor, float best) {
  __shared__ float partials[kWarp];
  float total = 0;
  row.for_each_token(floor, [&](float logit, int) { total += expf(row.score(logit, best)); });
  return block_sum(total, partials);
}

// The bin of top-p's threshold, or SCORE_BINS if all together fall short.
__device__ int threshold_bin(const Row &row) {
  uint32_t own = row.histogram->bins[SCORE_BINS - 1 - threadIdx.x];
  uint32_t wanted = Weigher::of_share(row.output.sampling.top_p);
  return __syncthreads_count(own + block_sum_after(own) < wanted);
}

// The winner among the tokens that reach `floor`. `drawn` is the winner of a larger set, and stands
// if it reaches the floor itself. Otherwise the best of the chunks' winners that do is the one to
// beat, and only chunks whose winners beat it are read.
__device__ Candidate draw_from(const Row &row, float floor, Candidate best, Candidate drawn) {
  __shared__ Candidate partials[2][kWarp];
  if (row.logit_of(drawn) >= floor) return drawn;
  drawn = row.draw(value_of(best), token_of(best));
  for (int chunk = threadIdx.x; chunk < row.chunk_count; chunk += kPickThreads) {
    Candidate own = row.chunks[chunk].drawn;
    if (own > drawn && row.logit_of(own) >= floor) drawn = own;
  }
  Candidate rival = drawn = block_best(drawn, partials[0]);
  row.for_each_token(
      floor, [&](float logit, int token) { drawn = max(drawn, row.draw(logit, token)); }, rival);
  return block_best(drawn, partials[1]);
}

// The sample under top-k, top-p and min-p. `drawn` is the winner with no filter.
__device__ int filtered_sample(const Row &row, Candidate best, Candidate drawn) {
  const sampling &rules = row.output.sampling;
  if (token_of(drawn) == token_of(best)) return token_of(best);
  float top = value_of(best), least = min_p_floor(&rules, top), floor = kLowestFloor;
  if (row.histogram) {
    constexpr float kSlack = 1.0F / 16;  // of a bin, for the rounding of scores
    int bin = threshold_bin(row);
    if (bin < SCORE_BINS - 1)
      floor = fmaxf(floor, bin_start(bin + 1 + kSlack, top, rules.temperature));
    drawn = draw_from(row, fmaxf(floor, least), best, drawn);
    if (row.logit_of(drawn) > bin_start(bin - kSlack, top, rules.temperature))
      return token_of(drawn);
    floor = top_p_threshold(row, floor, top, row.histogram->total);
  } else {
    if (uses_top_k(&rules, row.vocabulary)) floor = top_k_threshold(row, rules.top_k);
    if (rules.top_p < 1) floor = top_p_threshold(row, floor, top, total_from(row, floor, top));
  }
  return token_of(draw_from(row, fmaxf(floor, least), best, drawn));
}

// Lists the model's own likeliest tokens, each the best that is worse than the one before.
__device__ void list_likeliest(Row row, float log_total, step_output *top) {
  __shared__ Candidate partials[2][kWarp];
  row.output.adjustments = 0;
  float floor = top_k_floor(row, row.output.top_count);
  Candidate previous = ~Candidate{0};
  for (int i = 0; i < row.output.top_count; i++) {
    Candidate next = 0;
    row.for_each_token(floor, [&](float logit, int token) {
      if (to_candidate(logit, token) < previous) next = max(next, to_candidate(logit, token));
    });
    previous = block_best(next, partials[i % 2]);
    if (threadIdx.x == 0) top[i] = {token_of(previous), value_of(previous) - log_total};
  }
}

__global__ __launch_bounds__(kPickThreads) void pick_kernel(
    const __grid_constant__ SampleArguments in) {
  __shared__ Candidate best_partials[3][kWarp];
  __shared__ float partials[kWarp];
  let_next_kernel_start();
  Row row(in, blockIdx.x);
  await_inputs();

  Candidate highest = 0, best = 0, drawn = 0;
  for (int chunk = threadIdx.x; chunk < row.chunk_count; chunk += kPickThreads) {
    highest = max(highest, to_candidate(row.chunks[chunk].highest, 0));
    best = max(best, row.chunks[chunk].best);
    drawn = max(drawn, row.chunks[chunk].drawn);
  }
  float top = value_of(block_best(highest, best_partials[0]));
  if (row.wants_only_best()) {
    row.for_each_token(top - rounding_slack(top), [&](float logit, int token) {
      best = max(best, to_candidate(logit, token));
    });
  }
  best = block_best(best, best_partials[1]);
  drawn = block_best(drawn, best_partials[2]);
  float weight = 0;
  for (int chunk = threadIdx.x; chunk < row.chunk_count; chunk += kPickThreads) {
    weight += row.chunks[chunk].weight * expf(row.chunks[chunk].highest - top);
  }
  float log_total = top + logf(block_sum(weight, partials));

  bool failed = !isfinite(log_total) || value_of(best) == -INFINITY;
  int token = failed                        ? TOKEN_FAILED
              : row.output.target != SAMPLE ? row.output.target
              : row.draws()                 ? filtered_sample(row, best, drawn)
                                            : token_of(best);
  step_output *results = in.op.results + row.output.result;
  if (!failed && row.output.top_count) list_likeliest(row, log_total, results + 1);
  if (threadIdx.x == 0) results[0] = {token, row.logits[max(token, 0)] - log_total};
}

}  // namespace

void plan_sample(Planner &planner, const sample_op &op) {
  int chunk_count = DIVIDE_UP(op.vocabulary, kChunkTokens);
  auto histograms = planner.buffer<MassHistogram>(Buffer::kMassHistograms, op.rows);
  SampleArguments in = {op, planner.buffer<LogitChunk>(Buffer::kLogitChunks, op.rows * chunk_count),
                        chunk_count, op.top_p_alone ? histograms : nullptr};
  dim3 grid(DIVIDE_UP(in.chunk_count * kWarp, kScanThreads), op.rows);
  planner.launch(scan_kernel, {grid, kScanThreads}, in);
  if (op.top_p_alone) {
    grid.x = DIVIDE_UP(in.chunk_count * kWarp, kPickThreads);
    planner.launch(histogram_kernel, {grid, kPickThreads}, in);
  }
  planner.launch(pick_kernel, {dim3(op.rows), kPickThreads}, in);
}
