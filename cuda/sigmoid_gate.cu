// The sigmoid gate (sigmoid_gate_op). A thread takes four columns of a row.
#include "cuda/plan/planner.cuh"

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

__device__ inline float4 widen(uint2 quad) {
  return {first_of(quad.x), second_of(quad.x), first_of(quad.y), second_of(quad.y)};
}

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

  float4 values = widen(in.values[own]), gates;
  if (in.gates) {
    gates = in.gates[own];
  } else {
    auto times_input = [&](float4 weights, int at) {
      float4 x = widen(at < in.input_quads ? in.input[row * in.input_quads + at] : uint2{});
      return weights.x * x.x + weights.y * x.y + weights.z * x.z + weights.w * x.w;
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
  in.values[own] = {
      pack_pair(values.x * sigmoid_affinity(gates.x), values.y * sigmoid_affinity(gates.y)),
      pack_pair(values.z * sigmoid_affinity(gates.z), values.w * sigmoid_affinity(gates.w))};
}

}  // namespace

void plan_sigmoid_gate(Planner &planner, const sigmoid_gate_op &op) {
  int quads = op.width / 4;
  planner.launch(
      sigmoid_gate_kernel, {dim3(op.rows, DIVIDE_UP(quads, kThreads)), kThreads},
      {quads, reinterpret_cast<uint2 *>(op.values), reinterpret_cast<const float4 *>(op.gates),
       op.weights ? op.weights->length / 4 : 0,
       reinterpret_cast<const float4 *>(placed_or_null(op.weights)),
       reinterpret_cast<const uint2 *>(op.input)});
}
