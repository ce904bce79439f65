// The sigmoid gate, activations and copies of rows. A thread takes four columns of a row.
#include "cuda/plan/planner.cuh"
#include "cuda/quads.cuh"
#include "model/ops/gate.h"

namespace {

constexpr int kThreads = 256;
constexpr int kEarlyQuads = 2;  // of the weights, which a thread fetches before it waits

struct GateArguments {
  int quads;  // in a row
  uint2 *values;
  const float4 *gates;
  int input_quads;
  const float4 *weights;
  const uint2 *input;
};

__global__ __launch_bounds__(kThreads) void sigmoid_gate_kernel(const GateArguments in) {
  __shared__ float partials[kWarp];
  let_next_kernel_start();
  size_t row = blockIdx.x;
  int quad = blockIdx.y * kThreads + threadIdx.x;
  size_t own = row * in.quads + min(quad, in.quads - 1);
  float4 early[kEarlyQuads] = {};
#pragma unroll
  for (int i = 0; i < kEarlyQuads; i++) {
    int at = i * kThreads + threadIdx.x;
    load_if(at < in.input_quads, &early[i].x, &in.weights[at].x);
  }
  await_inputs();

  float4 values = widen_quad(in.values[own]), gates;
  if (in.gates) {
    gates = in.gates[own];
  } else {
    auto times_input = [&](float4 weights, int at) {
      float4 x = widen_quad(at < in.input_quads ? in.input[row * in.input_quads + at] : uint2{});
      return dot(weights, x);
    };
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEarlyQuads; i++) sum += times_input(early[i], i * kThreads + threadIdx.x);
    for (int at = kEarlyQuads * kThreads + threadIdx.x; at < in.input_quads; at += kThreads) {
      sum += times_input(in.weights[at], at);
    }
    sum = block_sum(sum, partials);
    gates = {sum, sum, sum, sum};
  }
  if (quad >= in.quads) return;
  in.values[own] = {pack_pair(values.x * sigmoid_of(gates.x), values.y * sigmoid_of(gates.y)),
                    pack_pair(values.z * sigmoid_of(gates.z), values.w * sigmoid_of(gates.w))};
}

__global__ __launch_bounds__(kThreads) void activate_kernel(const activate_op op) {
  let_next_kernel_start();
  await_inputs();
  size_t row = blockIdx.x;
  int column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= op.width) return;
  size_t own = (row * op.width + column) / 4;
  float4 x = reinterpret_cast<const float4 *>(op.sums)[own];
  float4 up = op.ups ? *reinterpret_cast<const float4 *>(op.ups + row * op.up_stride + column) : x;
  auto activate = [&](float sum, float factor) {
    return op.ups ? apply_gate(op.gate, sum, factor) : apply_ungated(op.ungated, sum);
  };
  reinterpret_cast<uint2 *>(op.output)[own] = {pack_pair(activate(x.x, up.x), activate(x.y, up.y)),
                                               pack_pair(activate(x.z, up.z), activate(x.w, up.w))};
}

// A block takes a row.
template <class Word>
__global__ __launch_bounds__(kThreads) void copy_rows_kernel(const copy_rows_op op) {
  let_next_kernel_start();
  size_t row = blockIdx.x, words = op.row_bytes / sizeof(Word);
  await_inputs();
  size_t other = op.pick[row];
  Word *to = static_cast<Word *>(op.to) + (op.scatters ? other : row) * words;
  const Word *from = static_cast<const Word *>(op.from) + (op.scatters ? row : other) * words;
  for (size_t i = threadIdx.x; i < words; i += kThreads) to[i] = from[i];
}

}  // namespace

void plan_activate(Planner &planner, const activate_op &op) {
  planner.launch(activate_kernel, {dim3(op.rows, DIVIDE_UP(op.width, 4 * kThreads)), kThreads}, op);
}

void plan_copy_rows(Planner &planner, const copy_rows_op &op) {
  size_t bits =
      op.row_bytes | reinterpret_cast<uintptr_t>(op.to) | reinterpret_cast<uintptr_t>(op.from);
  planner.launch(bits % sizeof(uint4) ? copy_rows_kernel<uint32_t> : copy_rows_kernel<uint4>,
                 {dim3(op.rows), kThreads}, op);
}

void plan_sigmoid_gate(Planner &planner, const sigmoid_gate_op &op) {
  int quads = op.width / 4;
  planner.launch(
      sigmoid_gate_kernel, {dim3(op.rows, DIVIDE_UP(quads, kThreads)), kThreads},
      {quads, reinterpret_cast<uint2 *>(op.values), reinterpret_cast<const float4 *>(op.gates),
       op.weights ? op.weights->length / 4 : 0,
       reinterpret_cast<const float4 *>(placed_or_null(op.weights)),
       reinterpret_cast<const uint2 *>(op.input)});
}
