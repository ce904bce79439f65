// The residual add fused with the next RMSNorm (add_norm_op). A block takes a row. With few rows on
// Hopper, a cluster of blocks does.
#include "cuda/add_norm.cuh"

namespace {

constexpr int kThreadLimit = 1024;
constexpr int kWidthLimit = 4 * 4 * kThreadLimit;
// With more rows, clusters queue for an H200's multiprocessors: 128 rows take 7 us in clusters, and
// 4 us with a block each.
constexpr int kClusterRowLimit = 16;

template <int kQuads, int kAtOnce, bool kEarly, int kRegisters, class Addend>
__global__ __maxnreg__(kRegisters) void add_norm_kernel(
    const __grid_constant__ AddNormArguments in) {
  __shared__ float partials[kAddNormRounds + 1][kWarp];
  let_next_kernel_start();
  add_norm_row<kQuads, kAtOnce, kEarly, Addend>(
      in, blockIdx.x, {0, in.op.width}, [&](int round, float2 own) {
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

template <int kQuads, int kAtOnce, bool kEarly, int kRegisters, class Addend = float>
bool launch_if_it_fits(Planner &planner, const AddNormArguments &in) {
  int threads = ROUND_UP(DIVIDE_UP(in.op.width, 4 * kQuads), kWarp);
  if (threads > MIN(kThreadLimit, (64 << 10) / kRegisters / kWarpGroup * kWarpGroup)) return false;
  planner.launch(add_norm_kernel<kQuads, kAtOnce, kEarly, kRegisters, Addend>,
                 {dim3(in.op.rows), threads, 0, !planner.hopper}, in);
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
  // With many rows, two blocks share a multiprocessor, so that one loads while the other sums. That
  // saves a third of the time of 8,192 rows on an H200.
  if (op.branches[1].rounded) {
    launch_if_it_fits<2, 8, false, 80, bf16>(planner, in) ||
        launch_if_it_fits<4, 1, false, 64, bf16>(planner, in);
    return;
  }
  bool few = op.rows <= planner.multiprocessors;
  (few && launch_if_it_fits<1, 8, true, 80>(planner, in)) ||
      (few && launch_if_it_fits<2, 4, true, 128>(planner, in)) ||
      launch_if_it_fits<2, 4, false, 80>(planner, in) ||
      launch_if_it_fits<4, 1, false, 64>(planner, in);
}
