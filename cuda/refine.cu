// The refined head (refine_op), by the rule of model/head/refine.h. The head's 8-bit copy has been
// scanned, and these kernels follow:
//
//     bound_kernel       bounds the logits of each chunk of rows
//     histogram_kernel*  counts the probability in each bin of scores
//     floor_kernel       finds each output's floors, which a row must reach to matter
//     list_kernel        lists the rows that may reach one, for an exact product
//     evidence_kernel*   adds up what proves that those rows were enough
//     verdict_kernel*    lists all rows for a second product if the proof fails, or else none
//
// Those with a * run only in a step that samples by top-p alone (model/head/nucleus.h).
#include "cuda/group.cuh"
#include "cuda/linear/product_plan.cuh"
#include "cuda/threshold.cuh"
#include "model/head/nucleus.h"

struct RefineOutput {
  float input_length;
  refine_floors floors;
};

// The best of a chunk's bounds, as they are and with their noise. For a forecast, `low` is the best
// scanned logit, and the upper bounds are infinite.
struct alignas(16) ChunkBounds {
  float low, noisy_low, high, noisy_high;
};

struct ScanHistogram {
  mass_histogram masses;
  unsigned long long leaders[SCORE_BINS];  // a noisy logit's sort key, then its row; 0 for none
};

struct Nuclei {
  ScanHistogram histograms[REFINE_OUTPUT_LIMIT];
  float bests[REFINE_OUTPUT_LIMIT];  // of the scanned logits
  nucleus_forecast forecasts[REFINE_OUTPUT_LIMIT];
  nucleus_evidence evidence[REFINE_OUTPUT_LIMIT];
  int32_t second_count;
};

namespace {

static_assert(REFINE_OUTPUT_LIMIT <= kStreamInputs);
constexpr int kThreads = 256;
constexpr int kLaneRows = REFINE_CHUNK_ROWS / kWarp;
constexpr int kVerdictBlocks = 32;
constexpr int kGroupRows = 2 * kGroupThreads;  // so that a large head fills the GPU once
static_assert(SCORE_BINS == kGroupThreads);

// What the kernels hand on.
struct Refinement {
  ChunkBounds *chunks;  // [outputs][chunks]
  RefineOutput *outputs;
  int32_t *rows;
  bool *refined;  // [head_rows]
  Nuclei *nuclei;
};

struct RefineArguments {
  refine_op op;
  int columns;
  int chunk_count;
  Refinement work;
};

__device__ void clear(ScanHistogram &histogram, int bin) {
  histogram.masses.scanned[bin] = histogram.masses.deficit[bin] = histogram.masses.excess[bin] = 0;
  histogram.leaders[bin] = 0;
}

// A warp takes a chunk. Each block finds the input's length for itself, which saves a launch.
__global__ __launch_bounds__(kThreads) void bound_kernel(
    const __grid_constant__ RefineArguments in) {
  __shared__ float partials[kWarp];
  const refine_op &op = in.op;
  int row = blockIdx.y;
  let_next_kernel_start();
  const batch_output &output = op.sample.outputs[row];
  bool draws = draws_freely(&output.sampling, op.sample.vocabulary);
  bool forecasts = needs_forecast(&op, row);
  int chunk = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  auto index_of = [&](int i) {
    return min(chunk * REFINE_CHUNK_ROWS + i * kWarp + lane_index(), op.head_rows - 1);
  };
  float reaches[kLaneRows], sums[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; i++) reaches[i] = op.reaches[index_of(i)];
  await_inputs();
#pragma unroll
  for (int i = 0; i < kLaneRows; i++) sums[i] = sum_at(&op, row, index_of(i));
  auto pairs = reinterpret_cast<const uint32_t *>(op.input) + row * in.columns / 2;
  float squares = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < in.columns / 2; i += kThreads) {
    squares += first_of(pairs[i]) * first_of(pairs[i]) + second_of(pairs[i]) * second_of(pairs[i]);
  }
  float length = sqrtf(block_sum(squares, partials));
  if (blockIdx.x == 0 && threadIdx.x == 0) in.work.outputs[row].input_length = length;

  float high = forecasts ? INFINITY : -INFINITY;
  ChunkBounds best = {-INFINITY, -INFINITY, high, high};
  // The kernel runs once a step, so the instruction cache is cold, and a rolled loop is quicker.
  __shared__ float2 loaded[kLaneRows][kThreads];
#pragma unroll
  for (int i = 0; i < kLaneRows; i++) loaded[i][threadIdx.x] = {sums[i], reaches[i]};
#pragma unroll 1
  for (int i = 0; i < kLaneRows; i++) {
    auto [sum, reach] = loaded[i][threadIdx.x];
    if (forecasts) {
      best.low = fmaxf(best.low, logit_of(&op, row, index_of(i), sum));
      continue;
    }
    bounds logit = bounds_around(&op, row, index_of(i), sum, reach * length);
    best.low = fmaxf(best.low, logit.low);
    best.high = fmaxf(best.high, logit.high);
    if (!draws) continue;
    bounds noisy = add_noise(&output, logit, op.first_token + index_of(i));
    best.noisy_low = fmaxf(best.noisy_low, noisy.low);
    best.noisy_high = fmaxf(best.noisy_high, noisy.high);
  }
  best = {lane_max(best.low), lane_max(best.noisy_low), lane_max(best.high),
          lane_max(best.noisy_high)};
  if (chunk < in.chunk_count && lane_index() == 0)
    in.work.chunks[row * in.chunk_count + chunk] = best;
  for (int bin = blockIdx.x * kThreads + threadIdx.x; forecasts && bin < SCORE_BINS;
       bin += gridDim.x * kThreads) {
    clear(in.work.nuclei->histograms[row], bin);
  }
}

// The n-th best of an output's chunks' bounds.
__device__ float nth_best(const RefineArguments &in, int row, int n, float ChunkBounds::*which) {
  const ChunkBounds *chunks = in.work.chunks + row * in.chunk_count;
  if (n == 1) {
    float best = -INFINITY;
    SHARE_OUT(chunk, in.chunk_count) best = fmaxf(best, chunks[chunk].*which);
    return group_best({best, 0}).value;
  }
  return find_threshold(-INFINITY, n, [&](float least, auto add) {
    SHARE_OUT(chunk, in.chunk_count) {
      if (chunks[chunk].*which >= least) add(chunks[chunk].*which, 1);
    }
  });
}

__device__ void add_mass(float &sum, float mass) {
  if (mass > 0) atomicAdd(&sum, mass);
}

// Sums vary with the order of arrival, which can change how many rows are refined but no token.
__global__ __launch_bounds__(kGroupThreads) void histogram_kernel(
    const __grid_constant__ RefineArguments in) {
  __shared__ ScanHistogram own;
  int row = blockIdx.y;
  let_next_kernel_start();
  bool forecasts = needs_forecast(&in.op, row);
  clear(own, threadIdx.x);
  await_inputs();
  if (!forecasts) return;
  float length = in.work.outputs[row].input_length;
  float best = nth_best(in, row, 1, &ChunkBounds::low);
  if (blockIdx.x == 0 && threadIdx.x == 0) in.work.nuclei->bests[row] = best;
#pragma unroll
  for (int i = 0; i < kGroupRows; i += kGroupThreads) {
    int index = blockIdx.x * kGroupRows + i + threadIdx.x;
    if (index >= in.op.head_rows) break;
    token_mass token = weigh_token(&in.op, row, index, length, best);
    // The last bin decides nothing, and most threads might contend for it.
    if (token.high_bin == SCORE_BINS - 1) continue;
    add_mass(own.masses.deficit[token.high_bin], token.deficit);
    add_mass(own.masses.excess[token.high_bin], token.excess);
    if (token.bin == SCORE_BINS - 1) continue;
    add_mass(own.masses.scanned[token.bin], token.scanned);
    atomicMax(&own.leaders[token.bin], uint64_t{sort_key(token.noisy_logit)} << 32 | index);
  }
  __syncthreads();
  ScanHistogram &all = in.work.nuclei->histograms[row];
  int bin = threadIdx.x;
  add_mass(all.masses.scanned[bin], own.masses.scanned[bin]);
  add_mass(all.masses.deficit[bin], own.masses.deficit[bin]);
  add_mass(all.masses.excess[bin], own.masses.excess[bin]);
  if (own.leaders[bin]) atomicMax(&all.leaders[bin], own.leaders[bin]);
}

__device__ refine_floors forecast_floors(const RefineArguments &in, int row) {
  __shared__ mass_histogram masses;
  __shared__ candidate leaders[SCORE_BINS];
  Nuclei &nuclei = *in.work.nuclei;
  const ScanHistogram &counted = nuclei.histograms[row];
  int bin = threadIdx.x;
  masses.scanned[bin] = counted.masses.scanned[bin];
  masses.deficit[bin] = counted.masses.deficit[bin];
  masses.excess[bin] = counted.masses.excess[bin];
  unsigned long long key = counted.leaders[bin];
  leaders[bin] = key ? make_candidate(from_sort_key(key >> 32), int(key)) : no_candidate();
  nucleus_forecast forecast = forecast_nucleus(&in.op, row, in.work.outputs[row].input_length,
                                               nuclei.bests[row], &masses, leaders, in.columns);
  if (threadIdx.x == 0) {
    nuclei.forecasts[row] = forecast;
    nuclei.evidence[row] = {};
  }
  return forecast.floors;
}

__global__ __launch_bounds__(kGroupThreads) void floor_kernel(
    const __grid_constant__ RefineArguments in) {
  let_next_kernel_start();
  int row = blockIdx.x, vocabulary = in.op.sample.vocabulary;
  const sampling rules = in.op.sample.outputs[row].sampling;
  await_inputs();
  refine_floors floors;
  if (uses_top_p_alone(&rules, vocabulary)) {
    floors = forecast_floors(in, row);
  } else {
    float leaders_low = nth_best(in, row, leaders_needed(&rules, vocabulary), &ChunkBounds::low);
    float noisy_low =
        draws_freely(&rules, vocabulary) ? nth_best(in, row, 1, &ChunkBounds::noisy_low) : 0;
    floors = floors_of(&rules, vocabulary, leaders_low, noisy_low);
  }
  if (threadIdx.x > 0) return;
  in.work.outputs[row].floors = floors;
  if (row == 0) *in.op.refined_rows = 0;
}

// A block takes a chunk. The list's order varies from run to run, but no row's sum depends on it.
__global__ __launch_bounds__(kThreads) void list_kernel(
    const __grid_constant__ RefineArguments in) {
  static_assert(kThreads == REFINE_CHUNK_ROWS);
  __shared__ int count, start;
  let_next_kernel_start();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  await_inputs();
  int index = blockIdx.x * kThreads + threadIdx.x;
  int own = min(lane_index(), in.op.sample.rows - 1);
  ChunkBounds chunk = in.work.chunks[own * in.chunk_count + blockIdx.x];
  bool reaches = reaches_floors(chunk.high, chunk.noisy_high, in.work.outputs[own].floors);
  unsigned rows = __ballot_sync(kAllLanes, reaches && own == lane_index());
  bool wanted = false;
  for (; index < in.op.head_rows && rows; rows &= rows - 1) {
    int row = __ffs(rows) - 1;
    RefineOutput output = in.work.outputs[row];
    wanted |= needs_refining(&in.op, row, index, output.input_length, output.floors);
  }
  if (index < in.op.head_rows) in.work.refined[index] = wanted;
  int place = wanted ? atomicAdd(&count, 1) : 0;
  if (!__syncthreads_or(wanted)) return;
  if (threadIdx.x == 0) start = atomicAdd(in.op.refined_rows, count);
  __syncthreads();
  if (wanted) in.work.rows[start + place] = index;
}

__global__ __launch_bounds__(kGroupThreads) void evidence_kernel(
    const __grid_constant__ RefineArguments in) {
  __shared__ float partials[EVIDENCE_KINDS][kWarp];
  int row = blockIdx.y;
  let_next_kernel_start();
  bool forecasts = needs_forecast(&in.op, row);
  await_inputs();
  if (!forecasts) return;
  Nuclei &nuclei = *in.work.nuclei;
  float length = in.work.outputs[row].input_length;
  witness_bounds witnesses = bound_witnesses(&in.op, row, &nuclei.forecasts[row]);
  nucleus_evidence own = {};
#pragma unroll
  for (int i = 0; i < kGroupRows; i += kGroupThreads) {
    int index = blockIdx.x * kGroupRows + i + threadIdx.x;
    if (index >= in.op.head_rows) break;
    add_evidence(&in.op, row, index, length, in.work.refined[index], &witnesses, &own);
  }
#pragma unroll
  for (int kind = 0; kind < EVIDENCE_KINDS; kind++) {
    float sum = lane_sum(own.sums[kind]);
    if (lane_index() == 0) partials[kind][threadIdx.x / kWarp] = sum;
  }
  __syncthreads();
  int kind = threadIdx.x / kWarp;
  if (kind >= EVIDENCE_KINDS) return;
  float sum = lane_sum(partials[kind][lane_index()]);
  if (lane_index() == 0) atomicAdd(&nuclei.evidence[row].sums[kind], sum);
}

// Lists every row if any output's proof fails, and none otherwise.
__global__ __launch_bounds__(kThreads) void verdict_kernel(
    const __grid_constant__ RefineArguments in) {
  let_next_kernel_start();
  int row = lane_index();
  bool forecasts = row < in.op.sample.rows && needs_forecast(&in.op, row);
  float top_p = forecasts ? in.op.sample.outputs[row].sampling.top_p : 1;
  await_inputs();
  Nuclei &nuclei = *in.work.nuclei;
  bool fails = forecasts && !is_proven(&nuclei.forecasts[row], &nuclei.evidence[row], top_p);
  int count = __any_sync(kAllLanes, fails) ? in.op.head_rows : 0;
  int first = blockIdx.x * kThreads + threadIdx.x;
  for (int index = first; index < count; index += gridDim.x * kThreads) in.work.rows[index] = index;
  if (first > 0) return;
  nuclei.second_count = count;
  if (count) *in.op.refined_rows = count;
}

}  // namespace

void plan_refine(Planner &planner, const refine_op &op) {
  int outputs = op.sample.rows;
  int chunk_count = DIVIDE_UP(op.head_rows, REFINE_CHUNK_ROWS);
  RefineArguments in = {
      op,
      op.head->columns,
      chunk_count,
      {planner.buffer<ChunkBounds>(Buffer::kRefineChunks, REFINE_OUTPUT_LIMIT * chunk_count),
       planner.buffer<RefineOutput>(Buffer::kRefineOutputs, REFINE_OUTPUT_LIMIT),
       planner.buffer<int32_t>(Buffer::kRefineRows, op.head_rows),
       planner.buffer<bool>(Buffer::kRefineFlags, op.head_rows),
       planner.buffer<Nuclei>(Buffer::kRefineNuclei, 1)}};
  LaunchShape groups = {dim3(DIVIDE_UP(op.head_rows, kGroupRows), outputs), kGroupThreads};
  planner.launch(bound_kernel,
                 {dim3(DIVIDE_UP(in.chunk_count * kWarp, kThreads), outputs), kThreads}, in);
  if (op.sample.top_p_alone) planner.launch(histogram_kernel, groups, in);
  planner.launch(floor_kernel, {dim3(outputs), kGroupThreads}, in);
  planner.launch(list_kernel, {dim3(DIVIDE_UP(op.head_rows, kThreads)), kThreads}, in);
  linear_op exact = {
      .rows = outputs, .matrix = op.head, .input = op.input, .output = op.sample.sums};
  plan_listed_rows(planner, exact, {in.work.rows, op.refined_rows});
  if (!op.sample.top_p_alone) return;
  planner.launch(evidence_kernel, groups, in);
  planner.launch(verdict_kernel, {dim3(kVerdictBlocks), kThreads}, in);
  plan_listed_rows(planner, exact, {in.work.rows, &in.work.nuclei->second_count});
}
