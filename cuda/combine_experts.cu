// A rank's part of the experts' weighted sum (combine_experts_op). A thread takes four columns.
#include "cuda/plan/planner.cuh"

namespace {

constexpr int kThreads = 128;

struct CombineArguments {
  route_op routes;
  int top_k;
  int quads;  // in a row
  const float4 *sums;
  float4 *output;
};

__global__ __launch_bounds__(kThreads) void combine_kernel(const CombineArguments in) {
  let_next_kernel_start();
  await_inputs();
  size_t row = blockIdx.x;
  int quad = blockIdx.y * kThreads + threadIdx.x;
  if (quad >= in.quads) return;
  float4 sum = {};
#pragma unroll 8
  for (int i = 0; i < in.top_k; i++) {
    size_t route = row * in.top_k + i;
    float weight = in.routes.weights[route];
    float4 addend =
        in.routes.experts[route] == NO_EXPERT ? float4{} : in.sums[route * in.quads + quad];
    sum = {sum.x + weight * addend.x, sum.y + weight * addend.y, sum.z + weight * addend.z,
           sum.w + weight * addend.w};
  }
  in.output[row * in.quads + quad] = sum;
}

}  // namespace

void plan_combine_experts(Planner &planner, const combine_experts_op &op) {
  int quads = op.width / 4;
  planner.launch(
      combine_kernel, {dim3(op.routes.rows, DIVIDE_UP(quads, kThreads)), kThreads},
      {op.routes, op.routes.routing->top_k, quads, reinterpret_cast<const float4 *>(op.sums),
       reinterpret_cast<float4 *>(op.output)});
}
