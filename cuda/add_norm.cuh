// The residual stream's sums and norms (add_norm_op) for one row, or for a block's slice of it.
//
// The row stays in registers, four columns at a time, so each value crosses memory once.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/plan/planner.cuh"
#include "cuda/quads.cuh"

// The most reductions over a row: for the branches' norms, the sum's norm and the outputs' norms.
constexpr int kAddNormRounds = 3;

struct AddNormArguments {
  enum Norm {
    kBranchNorm,
    kSumNorm = ADD_NORM_BRANCHES,
    kOutputNorm,
    kNorms = kOutputNorm + ADD_NORM_OUTPUTS
  };
  add_norm_op op;
  const float *norms[kNorms];
  bool adds;
  float column_share;

  explicit AddNormArguments(const add_norm_op &add_norm)
      : op(add_norm), column_share(1.0F / add_norm.width) {
    for (int i = 0; i < ADD_NORM_BRANCHES; i++)
      norms[kBranchNorm + i] = placed_or_null(op.branches[i].norm);
    for (int i = 0; i < ADD_NORM_OUTPUTS; i++)
      norms[kOutputNorm + i] = placed_or_null(op.outputs[i].norm);
    norms[kSumNorm] = placed_or_null(op.sum_norm);
    adds = op.branches[0].sums || op.branches[1].sums;
    if (!op.branches[1].sums) op.branches[1].addends = 0;
  }
};

// A block's columns.
struct Slice {
  int first;
  int end;
};

// A thread's share of a slice of BF16, which takes half the registers until it is added.
template <int kQuads>
struct RoundedShare {
  uint2 quads[kQuads];

  __device__ void load(const bf16 *own, int columns) {
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      int at = 4 * q * blockDim.x;
      quads[q] = at < columns ? *reinterpret_cast<const uint2 *>(own + at) : uint2{};
    }
  }
};

// A thread's share of a slice: kQuads runs of four columns. Those past its end hold 0.
template <int kQuads>
struct Share {
  float values[4 * kQuads] = {};

  // `own` is the thread's first column of a row, and `columns` those from there to the slice's end.
  __device__ void load(const float *own, int columns) {
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      int at = 4 * q * blockDim.x;
      load_if(at < columns, values + 4 * q, own + at);
    }
  }

  template <class Number>
  __device__ void store(Number *own, int columns) const {
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      const float *v = values + 4 * q;
      int at = 4 * q * blockDim.x;
      if (at >= columns) continue;
      if constexpr (sizeof(Number) == sizeof(float)) {
        *reinterpret_cast<float4 *>(own + at) = {v[0], v[1], v[2], v[3]};
      } else {
        *reinterpret_cast<uint2 *>(own + at) = {pack_pair(v[0], v[1]), pack_pair(v[2], v[3])};
      }
    }
  }

  __device__ void add(const Share &other, float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i++) values[i] += factor * other.values[i];
  }

  __device__ void add(const RoundedShare<kQuads> &other, float factor) {
    Share widened;
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      float4 quad = widen_quad(other.quads[q]);
      memcpy(widened.values + 4 * q, &quad, sizeof quad);
    }
    add(widened, factor);
  }

  __device__ float squares() const {
    float sum = 0;
#pragma unroll
    for (float value : values) sum += value * value;
    return sum;
  }

  // `row_squares` is the sum of all threads' `squares`.
  __device__ Share normalized(const AddNormArguments &in, const Share &weights,
                              float row_squares) const {
    float factor = rsqrtf(row_squares * in.column_share + in.op.epsilon);
    Share result;
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i++) result.values[i] = values[i] * weights.values[i] * factor;
    return result;
  }
};

// Waits for the kernel's inputs, runs the add-norm, and returns the last output. over_row(round,
// float2) sums two numbers over the row's threads.
//
// kAtOnce is how many addends (the experts' results) are loaded at a time. With 0, the add-norm
// must have only a first branch, and no norm of the sum. With kEarly the norms' weights load before
// the wait, which saves time for a few rows, but takes registers that many rows need.
template <int kQuads, int kAtOnce, bool kEarly, class Addend = float, class OverRow>
__device__ Share<kQuads> add_norm_row(const AddNormArguments &in, size_t row, Slice slice,
                                      OverRow over_row) {
  const add_norm_op &op = in.op;
  const add_norm_branch &weighted = op.branches[1];
  int column = slice.first + 4 * threadIdx.x;
  int columns = slice.end - column;
  size_t own = row * op.width + column;
  auto has = [&](int norm) {
    return in.norms[norm] && (kAtOnce > 0 || norm == in.kBranchNorm || norm >= in.kOutputNorm);
  };
  Share<kQuads> norms[in.kNorms];
#pragma unroll
  for (int i = 0; kEarly && i < in.kNorms; i++)
    norms[i].load(in.norms[i] + column, has(i) ? columns : 0);
  auto weights_of = [&](int norm) {
    if (!kEarly) norms[norm].load(in.norms[norm] + column, columns);
    return norms[norm];
  };
  float *hidden_at = op.hidden + size_t(op.pick ? op.pick[row] : row) * op.width + column;
  const float *plain_at = op.branches[0].sums + own;
  auto addend_at =
      reinterpret_cast<const Addend *>(weighted.sums) + row * weighted.addends * op.width + column;
  const float *weight_at = weighted.weights + row * weighted.addends + lane_index();
  int plain_columns = op.branches[0].sums ? columns : 0;
  int weight_count = weighted.weights ? weighted.addends - int(lane_index()) : 0;
  materialize(hidden_at), materialize(plain_at), materialize(addend_at), materialize(weight_at),
      materialize(own);
  materialize(plain_columns), materialize(weight_count);
  await_inputs();

  Share<kQuads> hidden, plain, combined;
  hidden.load(hidden_at, columns);
  plain.load(plain_at, plain_columns);
#pragma unroll 1
  for (int first = 0; kAtOnce > 0 && first < weighted.addends; first += kAtOnce) {
    std::conditional_t<std::is_same_v<Addend, float>, Share<kQuads>, RoundedShare<kQuads>>
        addends[MAX(kAtOnce, 1)];
    float weight = first < weight_count ? weight_at[first] : 1;
#pragma unroll
    for (int i = 0; i != kAtOnce; i++, addend_at += op.width) {
      addends[i].load(addend_at, first + i < weighted.addends ? columns : 0);
    }
#pragma unroll
    for (int i = 0; i != kAtOnce; i++) combined.add(addends[i], __shfl_sync(kAllLanes, weight, i));
  }

  if (has(in.kBranchNorm) || has(in.kBranchNorm + 1)) {
    float2 squares = over_row(0, float2{plain.squares(), combined.squares()});
    if (has(in.kBranchNorm)) plain = plain.normalized(in, weights_of(in.kBranchNorm), squares.x);
    if (has(in.kBranchNorm + 1))
      combined = combined.normalized(in, weights_of(in.kBranchNorm + 1), squares.y);
  }
  plain.add(combined, 1);
  if (has(in.kSumNorm)) {
    plain = plain.normalized(in, weights_of(in.kSumNorm), over_row(1, float2{plain.squares()}).x);
  }
  if (in.adds) {
    hidden.add(plain, op.branch_scale);
#pragma unroll
    for (float &value : hidden.values) value *= op.scalar;
    hidden.store(hidden_at, columns);
  }

  float squares = over_row(2, float2{hidden.squares()}).x;
  Share<kQuads> output;
#pragma unroll
  for (int i = 0; i < ADD_NORM_OUTPUTS; i++) {
    if (!has(in.kOutputNorm + i)) continue;
    output = hidden.normalized(in, weights_of(in.kOutputNorm + i), squares);
    output.store(reinterpret_cast<bf16 *>(op.outputs[i].values) + own, columns);
  }
  return output;
}

// On Hopper a few rows are each spread over a cluster, since one multiprocessor takes long to read
// a token's expert sums. The cluster's blocks are small enough to share a multiprocessor with the
// blocks of two products.
constexpr int kAddNormCluster = 8;
constexpr int kSliceWarpLimit = kWarp / kAddNormCluster;

__host__ __device__ inline int slice_columns(int width) {
  return ROUND_UP(DIVIDE_UP(width, kAddNormCluster), 64);
}

// The warps of a block that hold its slice.
__host__ __device__ inline int slice_warps(int width) {
  return DIVIDE_UP(slice_columns(width), 4 * kWarp);
}

// Sums over a cluster. Each warp sends its own sum to every block, so a round takes one trip
// through distributed shared memory and no barrier of the cluster.
struct ClusterSums {
  Barrier arrived[kAddNormRounds];
  float2 parts[kAddNormRounds][kWarp];

  // A barrier of the cluster must follow.
  __device__ void init(int width) {
    if (threadIdx.x >= kAddNormRounds) return;
    arrived[threadIdx.x].init(1);
    arrived[threadIdx.x].arrive_expecting(kAddNormCluster * slice_warps(width) * sizeof(float2));
  }

  // Only round 0 has a second number.
  __device__ float2 sum(int round, float2 own, int width) {
    auto over_lanes = [&](float2 part) {
      return float2{lane_sum(part.x), round == 0 ? lane_sum(part.y) : 0};
    };
    uint32_t lane = lane_index();
    own = over_lanes(own);
    float2 *place = &parts[round][threadIdx.x / kWarp * kAddNormCluster + blockIdx.x];
    if (lane < kAddNormCluster) send_to_block(lane, place, own, arrived[round]);
    arrived[round].await(0);
    return over_lanes(lane < kAddNormCluster * slice_warps(width) ? parts[round][lane] : float2{});
  }
};

template <int kAtOnce>
__device__ Share<1> add_norm_slice(const AddNormArguments &in, ClusterSums &sums) {
  int width = in.op.width;
  int first = blockIdx.x * slice_columns(width);
  return add_norm_row<1, kAtOnce, true>(
      in, blockIdx.y, {first, min(first + slice_columns(width), width)},
      [&](int round, float2 own) { return sums.sum(round, own, width); });
}
