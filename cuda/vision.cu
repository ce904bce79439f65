// The operations of model/ops/vision.h. A thread takes four columns of a row at a time.
#include "cuda/plan/planner.cuh"
#include "cuda/quads.cuh"

namespace {

constexpr int kThreads = 128;

__device__ inline void store_quad(const row_output &to, size_t row, int column, float4 quad) {
  size_t at = (row * to.stride + column) / 4;
  if (to.floats) {
    reinterpret_cast<float4 *>(to.floats)[at] = quad;
  } else {
    reinterpret_cast<uint2 *>(to.operands)[at] = pack_quad(quad);
  }
}

template <class Op, float (*kValue)(const Op *, int, int)>
__global__ __launch_bounds__(kThreads) void formula_kernel(const __grid_constant__ Op op) {
  let_next_kernel_start();
  await_inputs();
  int row = blockIdx.x, column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= op.to.width) return;
  store_quad(op.to, row, column,
             {kValue(&op, row, column), kValue(&op, row, column + 1), kValue(&op, row, column + 2),
              kValue(&op, row, column + 3)});
}

// A warp takes a row, which it reads three times: from memory, and then from L1.
__global__ __launch_bounds__(kThreads) void layer_norm_kernel(const layer_norm_op op) {
  let_next_kernel_start();
  await_inputs();
  size_t row = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (row >= op.to.rows) return;
  int quads = op.to.width / 4;
  auto *from = reinterpret_cast<const float4 *>(op.from) + row * quads;
  float sum = 0, squares = 0;
#pragma unroll 9
  for (int i = lane_index(); i < quads; i += kWarp) {
    float4 x = from[i];
    sum += (x.x + x.y) + (x.z + x.w);
  }
  float mean = lane_sum(sum) / op.to.width;
  auto centered = [&](int i) { return from[i] + float4{-mean, -mean, -mean, -mean}; };
  for (int i = lane_index(); i < quads; i += kWarp) squares += dot(centered(i), centered(i));
  float factor = rsqrtf(lane_sum(squares) / op.to.width + op.epsilon);
  for (int i = lane_index(); i < quads; i += kWarp) {
    float4 weight = reinterpret_cast<const float4 *>(op.weight)[i];
    float4 bias = reinterpret_cast<const float4 *>(op.bias)[i];
    store_quad(op.to, row, 4 * i, centered(i) * factor * weight + bias);
  }
}

}  // namespace

#define PLAN_FORMULA_OP(KIND, name)                                                          \
  void plan_##name(Planner &planner, const name##_op &op) {                                  \
    dim3 grid(op.to.rows, DIVIDE_UP(op.to.width, 4 * kThreads));                             \
    planner.launch(formula_kernel<name##_op, name##_value>, {grid, kThreads, 0, false}, op); \
  }
FOR_EACH_FORMULA_OP(PLAN_FORMULA_OP)

void plan_layer_norm(Planner &planner, const layer_norm_op &op) {
  planner.launch(layer_norm_kernel,
                 {dim3(DIVIDE_UP(op.to.rows, kThreads / kWarp)), kThreads, 0, false}, op);
}
