// Scoring and sampling (sample_op; the rules are in model/sampling/sampling.h).
//
// `scan_kernel` spreads a row over the whole GPU and sums up each chunk of it. `pick_kernel`
// combines those summaries, which settles scores, greedy choices and unfiltered samples. Filters
// come down to one threshold on the logit, found by radix selection, and a chunk whose best logit
// is below the threshold so far is never read.
#include <cfloat>

#include "cuda/candidate.cuh"
#include "cuda/plan/planner.cuh"
#include "cuda/threshold.cuh"

struct LogitChunk {
  float highest;    // of the model's own logits
  float weight;     // the sum of exp(logit - highest); NaN if a logit is not finite
  Candidate best;   // by adjusted logit
  Candidate drawn;  // by adjusted logit + temperature * noise
};

namespace {

constexpr int kLaneTokens = 8;
constexpr int kChunkTokens = kLaneTokens * kWarp;
constexpr int kScanThreads = 256;
constexpr int kPickThreads = 1024;
constexpr float kLowestFloor = -FLT_MAX;  // above the tokens that a mask drops, which may be most

struct SampleArguments {
  sample_op op;
  LogitChunk *chunks;
  int chunk_count;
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

  __device__ Row(const SampleArguments &in, size_t index)
      : op(in.op),
        output(in.op.outputs[index]),
        vocabulary(in.op.vocabulary),
        chunk_count(in.chunk_count),
        logits(in.op.sums + index * vocabulary),
        chunks(in.chunks + index * chunk_count) {}

  __device__ bool draws() const {
    return output.target == SAMPLE && output.sampling.temperature > 0;
  }

  __device__ float adjusted(float logit, int token) const {
    return output.adjustments ? adjust_logit(&op, &output, logit, token) : logit;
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

  // The block calls visit(adjusted logit, token) for each token that reaches `floor`.
  template <class Visit>
  __device__ void for_each_token(float floor, Visit visit) const {
    for (int first = threadIdx.x / kWarp; first < chunk_count; first += kPickThreads) {
      int own = first + lane_index() * kWarp;
      unsigned wanted = __ballot_sync(kAllLanes, own < chunk_count && best_in(own) >= floor);
      for (; wanted; wanted &= wanted - 1) {
        int chunk = first + (__ffs(wanted) - 1) * kWarp;
        float values[kLaneTokens];
        load(chunk, values);
#pragma unroll
        for (int i = 0; i < kLaneTokens; i++) {
          int token = token_at(chunk, i);
          if (token >= vocabulary) continue;
          float logit = adjusted(values[i], token);
          if (logit >= floor) visit(logit, token);
        }
      }
    }
  }
};

// A warp takes a chunk, and leaves the model's logits in place of the sums.
__global__ __launch_bounds__(kScanThreads) void scan_kernel(
    const __grid_constant__ SampleArguments in) {
  let_next_kernel_start();
  Row row(in, blockIdx.y);
  int chunk = (blockIdx.x * kScanThreads + threadIdx.x) / kWarp;
  await_inputs();
  if (chunk >= row.chunk_count) return;

  float logits[kLaneTokens];
  row.load(chunk, logits);
  LogitChunk summary = {.highest = -INFINITY};
#pragma unroll
  for (int i = 0; i < kLaneTokens; i++) {
    int token = Row::token_at(chunk, i);
    if (token >= row.vocabulary) continue;
    row.logits[token] = logits[i] = finish_logit(logits[i], in.op.logit_scale, in.op.logit_cap);
    if (!isfinite(logits[i])) summary.weight = NAN;
    summary.highest = fmaxf(summary.highest, logits[i]);
    float logit = row.adjusted(logits[i], token);
    summary.best = max(summary.best, to_candidate(logit, token));
    if (row.draws()) summary.drawn = max(summary.drawn, row.draw(logit, token));
  }
  summary.highest = lane_max(summary.highest);
#pragma unroll
  for (float logit : logits) summary.weight += expf(logit - summary.highest);
  summary = {summary.highest, lane_sum(summary.weight), warp_best(summary.best),
             warp_best(summary.drawn)};
  if (lane_index() == 0) row.chunks[chunk] = summary;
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

__device__ float top_p_threshold(const Row &row, float floor, float best) {
  __shared__ float partials[kWarp];
  const sampling &rules = row.output.sampling;
  auto weigh = [&](float logit) { return expf(relative_score(logit, best, rules.temperature)); };
  float total = 0;
  row.for_each_token(floor, [&](float logit, int) { total += weigh(logit); });
  total = block_sum(total, partials);

  // Tokens below an even share of what may be dropped can't add up to more than that.
  float negligible = (1 - rules.top_p) * total / row.vocabulary;
  floor = fmaxf(floor, best + rules.temperature * logf(negligible / 2));
  constexpr float kWhole = 0x1p31F;
  uint32_t wanted = max(__float2uint_ru(rules.top_p * kWhole), 1U);
  return find_threshold(floor, wanted, [&](float least, auto add) {
    row.for_each_token(least, [&](float logit, int) {
      add(logit, __float2uint_rn(weigh(logit) * (kWhole / total)));
    });
  });
}

// `drawn` is the winner among all tokens, and stands unless a filter drops it.
__device__ int filtered_sample(const Row &row, Candidate best, Candidate drawn) {
  __shared__ Candidate partials[kWarp];
  const sampling &rules = row.output.sampling;
  int token = token_of(drawn);
  if (token == token_of(best)) return token;
  float floor = kLowestFloor;
  if (uses_top_k(&rules, row.vocabulary)) floor = top_k_threshold(row, rules.top_k);
  if (rules.top_p < 1) floor = top_p_threshold(row, floor, value_of(best));
  floor = fmaxf(floor, min_p_floor(&rules, value_of(best)));
  if (row.adjusted(row.logits[token], token) >= floor) return token;
  drawn = row.draw(value_of(best), token_of(best));
  row.for_each_token(floor, [&](float logit, int id) { drawn = max(drawn, row.draw(logit, id)); });
  return token_of(block_best(drawn, partials));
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
  SampleArguments in = {op, planner.buffer<LogitChunk>(Buffer::kLogitChunks, op.rows * chunk_count),
                        chunk_count};
  dim3 grid(DIVIDE_UP(in.chunk_count * kWarp, kScanThreads), op.rows);
  planner.launch(scan_kernel, {grid, kScanThreads}, in);
  planner.launch(pick_kernel, {dim3(op.rows), kPickThreads}, in);
}
