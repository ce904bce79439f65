// The small operations: the start and the end of a step, fills and copies.
#include "cuda/plan/planner.cuh"
#include "model/step/cursor.h"

namespace {

constexpr int kThreads = 64;  // A thread takes a sequence.

struct CursorArguments {
  batch work;
  commit_op op;
};

__global__ __launch_bounds__(kThreads) void prepare_kernel(
    const __grid_constant__ CursorArguments in) {
  let_next_kernel_start();
  await_inputs();
  int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < in.work.sequence_count) prepare_sequence(&in.work, in.op.slots.cursors, index);
}

__global__ __launch_bounds__(kThreads) void commit_kernel(
    const __grid_constant__ CursorArguments in) {
  let_next_kernel_start();
  await_inputs();
  int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= in.work.sequence_count) return;
  commit_sequence(&in.op, &in.work, index);
}

LaunchShape for_sequences(const batch &work) {
  return {dim3(DIVIDE_UP(work.sequence_count, kThreads)), kThreads};
}

}  // namespace

void plan_prepare(Planner &planner, const prepare_op &op) {
  planner.launch(prepare_kernel, for_sequences(*op.batch),
                 {*op.batch, {.slots = {const_cast<slot_cursor *>(op.cursors)}}});
}

void plan_commit(Planner &planner, const commit_op &op) {
  planner.launch(commit_kernel, for_sequences(*op.batch), {*op.batch, op});
}

void plan_fill(Planner &planner, const fill_op &op) {
  planner.call([op](cudaStream_t stream) {
    return cuda_status(cudaMemsetAsync(op.to, op.byte, op.size_bytes, stream), "filling memory");
  });
}

void plan_copy(Planner &planner, const copy_op &op) {
  planner.call([op](cudaStream_t stream) {
    return cuda_status(cudaMemcpyAsync(op.to, op.from, op.size_bytes, cudaMemcpyDefault, stream),
                       "copying");
  });
}
