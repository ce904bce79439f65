// Add-norm (add_norm_op): a block takes a row, or a cluster does.
#include "cuda/add_norm.cuh"

namespace {

constexpr int kThreadLimit = 1024;
constexpr int kWidthLimit = 4 * 4 * kThreadLimit;
// With more rows than Hopper has multiprocessors, a block for each row already fills the card.
constexpr int kClusterRowLimit = 128;

template <int kQuads, int kThreads>
__global__ __launch_bounds__(kThreads) void add_norm_kernel(
    const __grid_constant__ AddNormArguments in) {
  __shared__ float partials[kAddNormRounds + 1][kWarp];
  let_next_kernel_start();
  add_norm_row<kQuads>(in, blockIdx.x, {0, in.op.width}, [&](int round, float2 own) {
    return float2{block_sum(own.x, partials[round]),
                  round == 0 ? block_sum(own.y, partials[kAddNormRounds]) : 0};
  });
}

__global__ __maxnreg__(96) void cluster_add_norm_kernel(
    const __grid_constant__ AddNormArguments in) {
  if constexpr (kHopper) {
    __shared__ ClusterSums sums;
    let_next_kernel_start();
    sums.init(in.op.width);
    sync_cluster();
    add_norm_slice<8>(in, sums);
  }
}

template <int kQuads, int kThreads>
bool launch_if_it_fits(Planner &planner, const AddNormArguments &in) {
  int threads = ROUND_UP(DIVIDE_UP(in.op.width, 4 * kQuads), kWarp);
  if (threads > kThreads) return false;
  planner.launch(add_norm_kernel<kQuads, kThreads>, {dim3(in.op.rows), threads, 0, !planner.hopper},
                 in);
  return true;
}

}  // namespace

void plan_add_norm(Planner &planner, const add_norm_op &op) {
  if (op.width > kWidthLimit) {
    return planner.note(failure(STATUS_UNIMPLEMENTED,
                                "a hidden size of %d is more than the %d that a GPU runs", op.width,
                                kWidthLimit));
  }
  AddNormArguments in(op);
  int threads = slice_warps(op.width) * kWarp;
  if (planner.hopper && op.rows <= kClusterRowLimit && threads <= kSliceWarpLimit * kWarp) {
    planner.launch(cluster_add_norm_kernel,
                   {dim3(kAddNormCluster, op.rows), threads, 0, true, kAddNormCluster}, in);
    return;
  }
  // The first two have few enough threads that their registers hold everything.
  launch_if_it_fits<1, 768>(planner, in) || launch_if_it_fits<2, 512>(planner, in) ||
      launch_if_it_fits<4, kThreadLimit>(planner, in);
}
