// The residual stream's sums and norms (join_op).
//
// A block takes a row and keeps it in registers, four columns at a time, so each value crosses
// memory once. The norms' weights are fetched before the inputs are ready.
#include "cuda/gpu.cuh"

namespace {

constexpr int kThreadLimit = 1024;
constexpr int kWidthLimit = 4 * 4 * kThreadLimit;

struct JoinArguments {
  join_op op;
  const float *branch_norms[JOIN_BRANCHES];
  const float *sum_norm;
  const float *output_norms[JOIN_OUTPUTS];
};

// A thread's share of a row. Columns past the row's end hold 0.
template <int kQuads>
struct Share {
  float values[4 * kQuads] = {};

  __device__ static int column(int quad) {
    return 4 * (threadIdx.x + quad * blockDim.x);
  }

  __device__ void load(const float *row, int width) {
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      if (row && column(q) < width) {
        *reinterpret_cast<float4 *>(values + 4 * q) =
            *reinterpret_cast<const float4 *>(row + column(q));
      }
    }
  }

  __device__ void store(float *row, int width) const {
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      const float *v = values + 4 * q;
      if (column(q) < width)
        *reinterpret_cast<float4 *>(row + column(q)) = {v[0], v[1], v[2], v[3]};
    }
  }

  __device__ void store(bf16 *row, int width) const {
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      const float *v = values + 4 * q;
      uint2 pairs = {pack_pair(v[0], v[1]), pack_pair(v[2], v[3])};
      if (column(q) < width) *reinterpret_cast<uint2 *>(row + column(q)) = pairs;
    }
  }

  __device__ void add(const Share &other, float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i++) values[i] += factor * other.values[i];
  }

  __device__ void multiply(const Share &weights, float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i++) values[i] = values[i] * factor * weights.values[i];
  }

  __device__ float inverse_rms(const join_op &op, float (&partials)[kWarp]) const {
    float squares = 0;
#pragma unroll
    for (float value : values) squares += value * value;
    return rsqrtf(block_sum(squares, partials) / op.width + op.epsilon);
  }
};

// The weighted sum of a branch's terms. Several terms' loads are in flight at once.
template <int kQuads>
__device__ Share<kQuads> load_branch(const join_branch &branch, size_t row, int width) {
  constexpr int kAtOnce = 8 / kQuads;
  Share<kQuads> sum;
  if (!branch.weights) {
    sum.load(branch.sums ? branch.sums + row * width : nullptr, width);
    return sum;
  }
  for (int first = 0; first < branch.terms; first += kAtOnce) {
    Share<kQuads> terms[kAtOnce];
    float weights[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      if (first + i >= branch.terms) continue;
      terms[i].load(branch.sums + (row * branch.terms + first + i) * width, width);
      weights[i] = branch.weights[row * branch.terms + first + i];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) sum.add(terms[i], weights[i]);
  }
  return sum;
}

template <int kQuads, int kThreads>
__global__ __launch_bounds__(kThreads) void join_kernel(const __grid_constant__ JoinArguments in) {
  __shared__ float partials[JOIN_BRANCHES + 2][kWarp];
  const join_op &op = in.op;
  size_t row = blockIdx.x;
  let_next_kernel_start();
  Share<kQuads> branch_norms[JOIN_BRANCHES], sum_norm, output_norms[JOIN_OUTPUTS];
#pragma unroll
  for (int i = 0; i < JOIN_BRANCHES; i++) branch_norms[i].load(in.branch_norms[i], op.width);
  sum_norm.load(in.sum_norm, op.width);
#pragma unroll
  for (int i = 0; i < JOIN_OUTPUTS; i++) output_norms[i].load(in.output_norms[i], op.width);
  await_inputs();

  Share<kQuads> hidden, branches[JOIN_BRANCHES], sum;
  hidden.load(op.hidden + (op.pick ? op.pick[row] : row) * op.width, op.width);
  if (op.branches[0].sums || op.branches[1].sums) {
#pragma unroll
    for (int i = 0; i < JOIN_BRANCHES; i++) {
      branches[i] = load_branch<kQuads>(op.branches[i], row, op.width);
    }
#pragma unroll
    for (int i = 0; i < JOIN_BRANCHES; i++) {
      if (in.branch_norms[i]) {
        branches[i].multiply(branch_norms[i], branches[i].inverse_rms(op, partials[i]));
      }
      sum.add(branches[i], 1);
    }
    if (in.sum_norm) sum.multiply(sum_norm, sum.inverse_rms(op, partials[JOIN_BRANCHES]));
    hidden.add(sum, op.branch_scale);
#pragma unroll
    for (float &value : hidden.values) value *= op.scalar;
    hidden.store(op.hidden + row * op.width, op.width);
  }

  float inverse_rms = hidden.inverse_rms(op, partials[JOIN_BRANCHES + 1]);
#pragma unroll
  for (int i = 0; i < JOIN_OUTPUTS; i++) {
    if (!in.output_norms[i]) continue;
    Share<kQuads> output = hidden;
    output.multiply(output_norms[i], inverse_rms);
    output.store(reinterpret_cast<bf16 *>(op.outputs[i].values) + row * op.width, op.width);
  }
}

template <int kQuads, int kThreads>
bool launch_if_it_fits(Gpu &gpu, const JoinArguments &in) {
  int threads = ROUND_UP(DIVIDE_UP(in.op.width, 4 * kQuads), kWarp);
  if (threads > kThreads) return false;
  gpu.launch(join_kernel<kQuads, kThreads>, {dim3(in.op.rows), threads}, in);
  return true;
}

}  // namespace

status reserve_join(Gpu &, const backend_limits &limits) {
  if (limits.model->hidden <= kWidthLimit) return ok();
  return failure(STATUS_UNIMPLEMENTED, "a hidden size of %d is more than the %d that a GPU runs",
                 limits.model->hidden, kWidthLimit);
}

void run_join(Gpu &gpu, const join_op &op) {
  JoinArguments in = {.op = op, .sum_norm = placed_or_null(op.sum_norm)};
  for (int i = 0; i < JOIN_BRANCHES; i++) in.branch_norms[i] = placed_or_null(op.branches[i].norm);
  for (int i = 0; i < JOIN_OUTPUTS; i++) in.output_norms[i] = placed_or_null(op.outputs[i].norm);
  // The first two have few enough threads that their registers hold everything.
  launch_if_it_fits<1, 768>(gpu, in) || launch_if_it_fits<2, 512>(gpu, in) ||
      launch_if_it_fits<4, kThreadLimit>(gpu, in);
}
