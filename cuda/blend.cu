// A rank's part of the experts' weighted sum (blend_op). A thread takes four columns of a row.
#include "cuda/gpu.cuh"

namespace {

constexpr int kThreads = 128;

struct BlendArguments {
  route_op routes;
  int top_k;
  int quads;  // in a row
  const float4 *sums;
  float4 *output;
};

__global__ __launch_bounds__(kThreads) void blend_kernel(const BlendArguments in) {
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
    float4 term =
        in.routes.experts[route] == NO_EXPERT ? float4{} : in.sums[route * in.quads + quad];
    sum = {sum.x + weight * term.x, sum.y + weight * term.y, sum.z + weight * term.z,
           sum.w + weight * term.w};
  }
  in.output[row * in.quads + quad] = sum;
}

}  // namespace

void run_blend(Gpu &gpu, const blend_op &op) {
  int quads = op.width / 4;
  gpu.launch(blend_kernel, {dim3(op.routes->rows, DIVIDE_UP(quads, kThreads)), kThreads},
             {*op.routes, op.routes->router->top_k, quads,
              reinterpret_cast<const float4 *>(op.sums), reinterpret_cast<float4 *>(op.output)});
}
