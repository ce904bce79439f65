// The operations of drafters (model/ops/draft.h), a small kernel each.
#include <cfloat>

#include "cuda/candidate.cuh"
#include "cuda/partials.cuh"
#include "cuda/plan/planner.cuh"
#include "cuda/quads.cuh"
#include "cuda/threshold.cuh"
#include "model/step/drafts.h"

namespace {

constexpr int kThreads = 256;
constexpr int kLookupThreads = 1024;
constexpr int kThreadColumns = 8, kBlockColumns = kThreads * kThreadColumns;

// An operation points to its batch in the host's memory, so a kernel takes a copy of both.
template <class Op>
struct WithBatch {
  Op op;
  batch work;

  explicit WithBatch(const Op &given) : op(given), work(*given.sink.batch) {}

  // Waits for the kernels ahead, and returns the operation as the formulas take it.
  __device__ Op begin() const {
    let_next_kernel_start();
    Op own = op;
    own.sink.batch = &work;
    await_inputs();
    return own;
  }
};

// A block takes a sequence.
__global__ __launch_bounds__(kLookupThreads) void lookup_drafts_kernel(
    const __grid_constant__ WithBatch<lookup_op> in) {
  constexpr int kAtOnce = 4;
  __shared__ uint32_t partials[kWarp];
  lookup_op op = in.begin();
  batch_sequence own = in.work.sequences[blockIdx.x];
  token_history history = history_of(&op, &own);
  for (int i = threadIdx.x; i < own.row_count; i += kLookupThreads) {
    store_token(&history, &in.work.tokens[own.first_row + i]);
  }
  if (!op.count || !takes_drafts(&op.sink, &own)) return;
  __syncthreads();

  uint32_t best = 0;
  for (int first = history.first + threadIdx.x; first < history.length;
       first += kAtOnce * kLookupThreads) {
    int32_t tokens[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      int end = first + i * kLookupThreads;
      tokens[i] = end < history.length ? *stored_token(&history, end) : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      if (tokens[i] == history.sample)
        best = max(best, match_score(&history, first + i * kLookupThreads));
    }
  }
  best = __reduce_max_sync(kAllLanes, best);
  if (lane_index() == 0) partials[threadIdx.x / kWarp] = best;
  __syncthreads();
  best = __reduce_max_sync(kAllLanes, partials[lane_index()]);
  if (threadIdx.x == 0) draft_from_match(&op, &own, &history, best);
}

// A thread takes a sequence.
__global__ __launch_bounds__(kThreads) void draft_rows_kernel(
    const __grid_constant__ WithBatch<draft_rows_op> in) {
  draft_rows_op op = in.begin();
  int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < op.sequence_count) make_draft_rows(&op, index);
}

// A block takes a sequence.
__global__ __launch_bounds__(kThreads) void shift_rows_kernel(
    const __grid_constant__ WithBatch<shift_rows_op> in) {
  shift_rows_op op = in.begin();
  batch_sequence own = in.work.sequences[blockIdx.x];
  for (int i = threadIdx.x; i < own.row_count; i += kThreads) shift_row(&op, &own, i);
}

struct GatherArguments {
  gather_op op;
  const float *norms[GATHER_PARTS], *inner_norms[GATHER_PARTS];
};

// A block takes one part of one row, and a thread four columns at a time. Its first four stay in
// registers, and their norms' weights load before the wait.
__global__ __launch_bounds__(kLookupThreads) void gather_kernel(
    const __grid_constant__ GatherArguments in) {
  __shared__ float partials[2][kWarp];
  const gather_op &op = in.op;
  const gather_part &part = op.parts[blockIdx.y];
  const float *norm = in.norms[blockIdx.y], *inner_norm = in.inner_norms[blockIdx.y];
  auto quad_of = [&](const float *row, int column) {
    return row && column < op.width ? *reinterpret_cast<const float4 *>(row + column)
                                    : float4{1, 1, 1, 1};
  };
  let_next_kernel_start();
  int first = 4 * threadIdx.x;
  float4 first_outer = quad_of(norm, first), first_inner = quad_of(inner_norm, first);
  await_inputs();
  const float *from = part.from + size_t(part.pick ? part.pick[blockIdx.x] : blockIdx.x) * op.width;
  float4 first_values = quad_of(from, first);
  auto for_each_quad = [&](auto visit) {
    if (first < op.width) visit(first, first_values, first_inner, first_outer);
    for (int i = first + 4 * blockDim.x; i < op.width; i += 4 * blockDim.x) {
      visit(i, quad_of(from, i), quad_of(inner_norm, i), quad_of(norm, i));
    }
  };

  float factor = 1;
  if (norm) {
    float squares = 0, inner_squares = 0;
    for_each_quad([&](int, float4 x, float4 inner, float4) {
      inner_squares += dot(x, x), squares += dot(x * inner, x * inner);
    });
    auto inverse_rms = [&](float sum) { return rsqrtf(sum / op.width + op.epsilon); };
    if (inner_norm) factor = inverse_rms(block_sum(inner_squares, partials[0]));
    factor *= inverse_rms(factor * factor * block_sum(squares, partials[1]));
  }
  size_t row_start = size_t{blockIdx.x} * op.stride + part.column;
  for_each_quad([&](int column, float4 x, float4 inner, float4 outer) {
    x = x * inner * factor * outer;
    size_t at = (row_start + column) / 4;
    if (op.floats) reinterpret_cast<float4 *>(op.floats)[at] = x;
    if (op.operands) reinterpret_cast<uint2 *>(op.operands)[at] = pack_quad(x);
  });
}

struct MixArguments {
  mix_rows_op op;
  const float *base;
};

// A thread takes one column of one row.
__global__ __launch_bounds__(kThreads) void mix_rows_kernel(
    const __grid_constant__ MixArguments in) {
  const mix_rows_op &op = in.op;
  let_next_kernel_start();
  await_inputs();
  int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= op.width) return;
  float sum = mix_column(&op, in.base, blockIdx.x, column);
  size_t at = size_t{blockIdx.x} * op.width + column;
  if (op.floats) op.floats[at] = sum;
  if (op.operands) reinterpret_cast<bf16 *>(op.operands)[at] = bf16(sum);
}

// A block takes a row, and a thread one class of its columns.
__global__ __launch_bounds__(FLOOR_CLASSES) void find_floors_kernel(
    const __grid_constant__ find_floors_op op) {
  let_next_kernel_start();
  await_inputs();
  float highest = class_maximum(&op, blockIdx.x, threadIdx.x);
  float floor = find_threshold(-FLT_MAX, op.count, [&](float least, auto add) {
    if (highest >= least) add(highest, 1);
  });
  if (threadIdx.x == 0) op.floors[blockIdx.x] = floor;
}

struct ChooseArguments {
  WithBatch<choose_draft_op> step;
  const float *token_map, *cluster_map;
  uint4 *partials;  // [drafts][blocks along x]
};

// Blocks along x share out a draft's columns, and the last collects the best of each.
__global__ __launch_bounds__(kThreads) void choose_draft_kernel(
    const __grid_constant__ ChooseArguments in) {
  __shared__ Candidate warps_best[kThreads / kWarp];
  choose_draft_op op = in.step.begin();
  draft_choice choice;
  if (!begin_choice(&op, blockIdx.y, &choice)) return;
  Candidate best = 0;
#pragma unroll 1
  for (int first = blockIdx.x * kBlockColumns; first < op.width;
       first += gridDim.x * kBlockColumns) {
    draft_candidate columns[kThreadColumns];  // They load together.
#pragma unroll
    for (int i = 0; i < kThreadColumns; i++) {
      int column = min(first + i * kThreads + int(threadIdx.x), op.width - 1);
      columns[i] = candidate_at(&op, in.token_map, in.cluster_map, blockIdx.y, column);
    }
#pragma unroll
    for (draft_candidate own : columns) {
      best = max(best, to_candidate(draft_score(&op, &choice, own), own.token));
    }
  }
  best = warp_best(best);
  if (lane_index() == 0) warps_best[threadIdx.x / kWarp] = best;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  for (Candidate other : warps_best) best = max(best, other);

  // The key is sent in two words, so that neither can equal kEmptyWord (partials.cuh).
  uint4 *places = in.partials + blockIdx.y * gridDim.x;
  int others = gridDim.x - 1;
  if (blockIdx.x < others) {
    uint32_t key = best >> 32;
    if (threadIdx.x == 0)
      publish(places + blockIdx.x, {key >> 1, key & 1, uint32_t(token_of(best)), 0});
    return;
  }
  constexpr int kAtOnce = 4;
  for (int first = 0; first < others; first += kAtOnce * kWarp) {
    int own = first + kAtOnce * threadIdx.x;
    uint4 found[kAtOnce] = {};
    take_partials(found, places + own, 1, others - own);
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      Candidate other = Candidate{found[i].x << 1 | found[i].y} << 32 | ~found[i].z;
      if (own + i < others) best = max(best, other);
    }
  }
  best = warp_best(best);
  if (threadIdx.x == 0) end_choice(&op, &choice, token_of(best));
}

}  // namespace

void plan_lookup(Planner &planner, const lookup_op &op) {
  planner.launch(lookup_drafts_kernel, {dim3(op.sink.batch->sequence_count), kLookupThreads},
                 WithBatch(op));
}

void plan_draft_rows(Planner &planner, const draft_rows_op &op) {
  planner.launch(draft_rows_kernel, {dim3(DIVIDE_UP(op.sequence_count, kThreads)), kThreads},
                 WithBatch(op));
}

void plan_shift_rows(Planner &planner, const shift_rows_op &op) {
  planner.launch(shift_rows_kernel, {dim3(op.sink.batch->sequence_count), kThreads}, WithBatch(op));
}

void plan_gather(Planner &planner, const gather_op &op) {
  GatherArguments in = {op};
  for (int i = 0; i < GATHER_PARTS; i++) {
    in.norms[i] = placed_or_null(op.parts[i].norm);
    in.inner_norms[i] = placed_or_null(op.parts[i].inner_norm);
  }
  int threads = MIN(ROUND_UP(op.width / 4, kWarp), kLookupThreads);
  planner.launch(gather_kernel, {dim3(op.rows, op.parts[1].from ? 2 : 1), threads}, in);
}

void plan_mix_rows(Planner &planner, const mix_rows_op &op) {
  planner.launch(mix_rows_kernel, {dim3(op.rows, DIVIDE_UP(op.width, kThreads)), kThreads},
                 {op, placed_or_null(op.base)});
}

void plan_find_floors(Planner &planner, const find_floors_op &op) {
  planner.launch(find_floors_kernel, {dim3(op.rows), FLOOR_CLASSES}, op);
}

void plan_choose_draft(Planner &planner, const choose_draft_op &op) {
  // A block's start takes several trips to memory, so the grid is kept to one wave.
  int drafts = op.sequence_count * op.drafts_each, blocks = 4 * planner.multiprocessors;
  dim3 grid(MIN(DIVIDE_UP(op.width, kBlockColumns), MAX(blocks / drafts, 1)), drafts);
  planner.launch(choose_draft_kernel, {grid, kThreads},
                 {WithBatch(op), placed_or_null(op.token_map), placed_or_null(op.cluster_map),
                  planner.buffer<uint4>(Buffer::kPartials, MAX(blocks, drafts))});
}
