// The norms that span all heads of the queries and of the keys (qk_norm_op). A block takes one of
// the two in one row, and a thread four columns at a time.
#include "cuda/plan/planner.cuh"
#include "cuda/quads.cuh"

namespace {

constexpr int kThreads = 512;
constexpr int kHeldQuads = 3;  // in registers, which is all of MiniMax M2's 6,144 columns

struct Part {
  float4 *values;  // in the first row
  const float4 *weights;
  int quads;
  float share;
};

struct QkNormArguments {
  qk_norm_op op;
  Part parts[QK_PARTS];
};

__global__ __launch_bounds__(kThreads) void qk_norm_kernel(const QkNormArguments in) {
  __shared__ float partials[kWarp];
  let_next_kernel_start();
  const Part part = blockIdx.y ? in.parts[1] : in.parts[0];
  float4 *values = part.values + size_t(blockIdx.x) * (in.op.width / 4);
  float *mean_square = &in.op.mean_squares[blockIdx.x * QK_PARTS + blockIdx.y];
  int first_unheld = kHeldQuads * kThreads + threadIdx.x;
  float4 weights[kHeldQuads] = {}, held[kHeldQuads] = {};
#pragma unroll
  for (int i = 0; i < kHeldQuads; i++) {
    int at = i * kThreads + threadIdx.x;
    load_if(in.op.scales && at < part.quads, &weights[i].x, &part.weights[at].x);
  }
  await_inputs();

  float squares = 0, mean;
#pragma unroll
  for (int i = 0; i < kHeldQuads; i++) {
    int at = i * kThreads + threadIdx.x;
    if (at < part.quads) held[i] = values[at];
    squares += dot(held[i], held[i]);
  }
  if (in.op.measures) {
    for (int at = first_unheld; at < part.quads; at += kThreads)
      squares += dot(values[at], values[at]);
    mean = block_sum(squares, partials) * part.share;
    if (threadIdx.x == 0) *mean_square = mean;
  } else {
    mean = *mean_square;
  }
  if (!in.op.scales) return;

  float factor = rsqrtf(mean + in.op.epsilon);
#pragma unroll
  for (int i = 0; i < kHeldQuads; i++) {
    int at = i * kThreads + threadIdx.x;
    if (at < part.quads) values[at] = held[i] * factor * weights[i];
  }
  for (int at = first_unheld; at < part.quads; at += kThreads) {
    values[at] = values[at] * factor * part.weights[at];
  }
}

}  // namespace

void plan_qk_norm(Planner &planner, const qk_norm_op &op) {
  QkNormArguments in = {op};
  float *values = op.qkv;
  for (int i = 0; i < QK_PARTS; i++) {
    const vector *weights = op.spec->weights[i];
    in.parts[i] = {reinterpret_cast<float4 *>(values),
                   reinterpret_cast<const float4 *>(weights->placed), weights->length / 4,
                   op.spec->shares[i]};
    values += weights->length;
  }
  planner.launch(qk_norm_kernel, {dim3(op.rows, QK_PARTS), kThreads}, in);
}
