// Refinement of a scanned head (refine_op), by the rule of model/head/refine.h: bounds for each
// chunk of rows, each output's floors, the list of rows that reach one, and their exact sums.
#include "cuda/linear/product_plan.cuh"
#include "cuda/threshold.cuh"
#include "model/head/refine.h"

struct RefineOutput {
  float input_length;
  refine_floors floors;
};

namespace {

static_assert(REFINE_OUTPUT_LIMIT <= kStreamInputs);
constexpr int kThreads = 256;
constexpr int kFloorThreads = 1024;

// What the kernels hand on.
struct Refinement {
  float2 *chunk_lows;  // [outputs][chunks]: the best lower bound, and the best with its noise
  RefineOutput *outputs;
  int32_t *rows;
};

struct RefineArguments {
  refine_op op;
  int columns;
  int chunk_count;
  Refinement work;
};

// A warp takes a chunk. Each block finds the input's length for itself, which saves a launch.
__global__ __launch_bounds__(kThreads) void bound_kernel(
    const __grid_constant__ RefineArguments in) {
  __shared__ float partials[kWarp];
  const refine_op &op = in.op;
  int row = blockIdx.y;
  let_next_kernel_start();
  const batch_output &output = op.sample.outputs[row];
  bool draws = draws_freely(&output.sampling, op.sample.vocabulary);
  await_inputs();
  auto pairs = reinterpret_cast<const uint32_t *>(op.input) + row * in.columns / 2;
  float squares = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < in.columns / 2; i += kThreads) {
    squares += first_of(pairs[i]) * first_of(pairs[i]) + second_of(pairs[i]) * second_of(pairs[i]);
  }
  float length = sqrtf(block_sum(squares, partials));
  if (blockIdx.x == 0 && threadIdx.x == 0) in.work.outputs[row].input_length = length;

  int chunk = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  float2 lows = {-INFINITY, -INFINITY};
#pragma unroll
  for (int i = 0; i < REFINE_CHUNK_ROWS / kWarp; i++) {
    int index = min(chunk * REFINE_CHUNK_ROWS + i * kWarp + lane_index(), op.head_rows - 1);
    bounds logit = logit_bounds(&op, row, index, length);
    lows.x = fmaxf(lows.x, logit.low);
    if (draws) lows.y = fmaxf(lows.y, add_noise(&output, logit, op.first_token + index).low);
  }
  lows = {lane_max(lows.x), lane_max(lows.y)};
  if (chunk < in.chunk_count && lane_index() == 0) {
    in.work.chunk_lows[row * in.chunk_count + chunk] = lows;
  }
}

__global__ __launch_bounds__(kFloorThreads) void floor_kernel(
    const __grid_constant__ RefineArguments in) {
  let_next_kernel_start();
  const sampling rules = in.op.sample.outputs[blockIdx.x].sampling;
  int vocabulary = in.op.sample.vocabulary;
  const float2 *lows = in.work.chunk_lows + blockIdx.x * in.chunk_count;
  await_inputs();
  auto nth_best = [&](int n, float float2::*which) {
    return find_threshold(-INFINITY, n, [&](float least, auto add) {
      for (int chunk = threadIdx.x; chunk < in.chunk_count; chunk += kFloorThreads) {
        if (lows[chunk].*which >= least) add(lows[chunk].*which, 1);
      }
    });
  };
  float leaders_low = nth_best(leaders_needed(&rules, vocabulary), &float2::x);
  float noisy_low = draws_freely(&rules, vocabulary) ? nth_best(1, &float2::y) : 0;
  if (threadIdx.x > 0) return;
  in.work.outputs[blockIdx.x].floors = floors_of(&rules, vocabulary, leaders_low, noisy_low);
  if (blockIdx.x == 0) *in.op.refined_rows = 0;
}

// The list's order varies from run to run, but no row's sum depends on it.
__global__ __launch_bounds__(kThreads) void list_kernel(
    const __grid_constant__ RefineArguments in) {
  let_next_kernel_start();
  await_inputs();
  int index = blockIdx.x * kThreads + threadIdx.x;
  for (int row = 0; index < in.op.head_rows && row < in.op.sample.rows; row++) {
    RefineOutput output = in.work.outputs[row];
    if (!needs_refining(&in.op, row, index, output.input_length, output.floors)) continue;
    in.work.rows[atomicAdd(in.op.refined_rows, 1)] = index;
    return;
  }
}

}  // namespace

void plan_refine(Planner &planner, const refine_op &op) {
  int outputs = op.sample.rows;
  int chunk_count = DIVIDE_UP(op.head_rows, REFINE_CHUNK_ROWS);
  RefineArguments in = {
      op,
      op.head->columns,
      chunk_count,
      {planner.buffer<float2>(Buffer::kRefineLows, REFINE_OUTPUT_LIMIT * chunk_count),
       planner.buffer<RefineOutput>(Buffer::kRefineOutputs, REFINE_OUTPUT_LIMIT),
       planner.buffer<int32_t>(Buffer::kRefineRows, op.head_rows)}};
  planner.launch(bound_kernel,
                 {dim3(DIVIDE_UP(in.chunk_count * kWarp, kThreads), outputs), kThreads}, in);
  planner.launch(floor_kernel, {dim3(outputs), kFloorThreads}, in);
  planner.launch(list_kernel, {dim3(DIVIDE_UP(op.head_rows, kThreads)), kThreads}, in);
  linear_op exact = {
      .rows = outputs, .matrix = op.head, .input = op.input, .output = op.sample.sums};
  plan_listed_rows(planner, exact, {in.work.rows, op.refined_rows});
}
