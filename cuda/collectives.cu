// The operations among ranks. A collective reports its own failure (collectives.h).
#include "cuda/plan/planner.cuh"
#include "cuda/quads.cuh"

namespace {

constexpr int kThreads = 256;

struct ConvertArguments {
  float4 *wide;
  uint2 *narrow;
  size_t quads;
};

template <bool kNarrows>
__global__ __launch_bounds__(kThreads) void convert_kernel(const ConvertArguments in) {
  let_next_kernel_start();
  await_inputs();
  size_t i = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= in.quads) return;
  if constexpr (kNarrows) {
    in.narrow[i] = pack_quad(in.wide[i]);
  } else {
    in.wide[i] = widen_quad(in.narrow[i]);
  }
}

template <class Queue>
void plan_collective(Planner &planner, Queue queue) {
  planner.call([queue](cudaStream_t stream) {
    queue(stream);
    return ok();
  });
}

}  // namespace

void plan_all_reduce(Planner &planner, const all_reduce_op &op) {
  if (!op.as_operands) {
    return plan_collective(planner, [op](cudaStream_t stream) { queue_all_reduce(&op, stream); });
  }
  size_t quads = op.count / 4;
  ConvertArguments in = {reinterpret_cast<float4 *>(op.values),
                         planner.buffer<uint2>(Buffer::kNarrowSums, quads), quads};
  LaunchShape shape = {dim3(DIVIDE_UP(quads, kThreads)), kThreads};
  planner.launch(convert_kernel<true>, shape, in);
  plan_collective(planner, [op, in](cudaStream_t stream) {
    queue_operand_sum(&op, reinterpret_cast<operand *>(in.narrow), stream);
  });
  planner.launch(convert_kernel<false>, shape, in);
}

void plan_all_gather(Planner &planner, const all_gather_op &op) {
  plan_collective(planner, [op](cudaStream_t stream) { queue_all_gather(&op, stream); });
}

void plan_all_to_all(Planner &planner, const all_to_all_op &op) {
  plan_collective(planner, [op](cudaStream_t stream) { queue_all_to_all(&op, stream); });
}
