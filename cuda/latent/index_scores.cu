// The indexer's scores: for each key that a row sees, the sum over heads of weight * relu(q . key).
//
// A block takes a few rows, whose rotated queries it keeps in shared memory, and a share of their
// keys. A warp takes 16 keys at a time, straight from the cache into the A of an `mma`, with heads
// as its columns. A lane reads eight columns in a row of both, which only reorders the sum. The
// first keys come before the wait, and each further set during the products of the one before.
#include "cuda/latent/index_scores.cuh"

namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kBlockKeys = 16 * kWarps;
constexpr int kRowLimit = 4;  // of a block
constexpr int kSteps = kIndexSizeLimit / 32;

// The padding puts neighbouring heads in unlike banks.
struct StagedRow {
  uint4 queries[kIndexHeadLimit][kIndexSizeLimit / 8 + 4];
  float weights[kIndexHeadLimit];
};

struct ScoreArguments : IndexArguments {
  int block_rows;
};

struct WarpKeys {
  uint4 chunks[2][kSteps];  // of keys lane / 4 and 8 after it

  __device__ WarpKeys(const ScoreArguments &in, const int32_t *table, int first, int end) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int key = first + lane_index() / 4 + 8 * half;
      const bf16 *from =
          in.entry(key < end ? in.place_of(table, key) : 0) + in.latent_size + in.rope_size;
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        int column = 32 * step + lane_index() % 4 * 8;
        bool real = key < end && column < in.size;
        chunks[half][step] =
            real ? __ldcg(reinterpret_cast<const uint4 *>(from + column)) : uint4{};
      }
    }
  }

  // In every lane, the scores of its two keys.
  __device__ float2 score(const StagedRow &row, int heads) const {
    float2 scores = {};
#pragma unroll 4
    for (int head = 0; head < heads; head += 8) {
      float sums[4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        uint4 query = row.queries[head + lane_index() / 4][4 * step + lane_index() % 4];
        uint4 low = chunks[0][step], high = chunks[1][step];
        mma(sums, {low.x, high.x, low.y, high.y}, query.x, query.y);
        mma(sums, {low.z, high.z, low.w, high.w}, query.z, query.w);
      }
      float2 weights = reinterpret_cast<const float2 *>(row.weights + head)[lane_index() % 4];
      scores.x += weights.x * fmaxf(sums[0], 0) + weights.y * fmaxf(sums[1], 0);
      scores.y += weights.x * fmaxf(sums[2], 0) + weights.y * fmaxf(sums[3], 0);
    }
    return {lane_sum<1, 4>(scores.x), lane_sum<1, 4>(scores.y)};
  }
};

// Heads past the last get zeros.
__device__ void stage_row(const ScoreArguments &in, int row, StagedRow &to) {
  QuadTurn turn(in, in.interleaved, in.tokens[row].position, 4 * lane_index());
  await_inputs();
  float weight = threadIdx.x < in.heads ? row_of(in.weights, row)[threadIdx.x] : 0;
  constexpr int kWarpHeads = kIndexHeadLimit / kWarps;
  float4 quads[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; i++) {
    int head = i * kWarps + threadIdx.x / kWarp;
    quads[i] = turn.of(row_of(in.queries, row) + head * in.size, head < in.heads ? in.size : 0);
  }
#pragma unroll
  for (int i = 0; i < kWarpHeads; i++) {
    store_quad(reinterpret_cast<bf16 *>(to.queries[i * kWarps + threadIdx.x / kWarp]) + turn.column,
               quads[i]);
  }
  if (threadIdx.x < kIndexHeadLimit) to.weights[threadIdx.x] = weight;
}

// For rows of one sequence. Each gets scores for all the keys that the last of them sees.
__device__ void score_rows(const ScoreArguments &in, int first_row, int end_row,
                           StagedRow *staged) {
  int end = in.keys_of_row(end_row - 1), stride = gridDim.y * kBlockKeys;
  if (in.keeps_all(end_row - 1) || blockIdx.y * kBlockKeys >= end) return;
  const int32_t *table = in.table_of(first_row);
  int first = blockIdx.y * kBlockKeys + 16 * warp_index();
  WarpKeys keys(in, table, first, end);
  for (int row = first_row; row < end_row; row++) stage_row(in, row, staged[row - first_row]);
  __syncthreads();
  for (; first < end; first += stride) {
    WarpKeys next(in, table, first + stride, end);
    int half = lane_index() % 4, key = first + lane_index() / 4 + 8 * half;
    for (int row = first_row; row < end_row; row++) {
      float2 scores = keys.score(staged[row - first_row], in.heads);
      if (half < 2 && key < end) in.scores_of(row)[key] = half ? scores.y : scores.x;
    }
    keys = next;
  }
  __syncthreads();
}

__global__ __launch_bounds__(kThreads,
                             2) void scores_kernel(const __grid_constant__ ScoreArguments in) {
  let_next_kernel_start();
  auto *staged = reinterpret_cast<StagedRow *>(dynamic_shared());
  int row = in.first_row + blockIdx.x * in.block_rows, last = min(row + in.block_rows, in.end_row);
  while (row < last) {
    int end = row + 1;
    while (end < last && in.table_of(end) == in.table_of(row)) end++;
    score_rows(in, row, end, staged);
    row = end;
  }
  if (blockIdx.x + blockIdx.y == 0) await_inputs();
}

}  // namespace

void plan_index_scores(Planner &planner, const IndexArguments &common, int sequence_rows) {
  // One long context among short ones must not be left to a few blocks.
  constexpr int kLeastShares = 16;
  ScoreArguments in = {common, MIN(sequence_rows, kRowLimit)};
  int tiles = DIVIDE_UP(in.end_row - in.first_row, in.block_rows);
  int shares =
      MAX(2 * planner.multiprocessors / tiles, sequence_rows > DECODE_ROW_LIMIT ? 2 : kLeastShares);
  shares = MAX(1, MIN(shares, DIVIDE_UP(in.stride, kBlockKeys)));
  planner.launch(scores_kernel,
                 {dim3(tiles, shares), kThreads, int(in.block_rows * sizeof(StagedRow))}, in);
}
