// The planner's choices, in words.
#include <stdio.h>

#include <string>

#include "cuda/linear/plan.cuh"

namespace {

constexpr Card kHopperCard = {.multiprocessors = 132, .hopper = true, .shared_bytes = 227 << 10};

std::string describe_kernels(const placed_matrix &weights, Workload work) {
  int k_splits = plan_k_splits(kHopperCard, weights, work);
  std::string text;
  for (const ProductPlan &plan : plan_product(kHopperCard, weights, work, k_splits)) {
    std::string blocks = std::to_string(plan.shape.grid.x);
    text += text.empty() ? "" : " + ";
    text += plan.method == Method::kStream       ? "stream " + blocks
            : plan.method == Method::kTwoSegment ? "two-segment " + blocks
            : plan.method == Method::kTiled      ? "tiled " + blocks
                                                 : "cuBLASLt";
  }
  return k_splits > 1 ? text + " in " + std::to_string(k_splits) + " splits" : text;
}

}  // namespace

status cuda_describe_product(const matrix *weights, const router_block *router, int tokens,
                             cuda_choice *out) {
  placed_matrix shape;
  TRY(with_context(plan_segments(*weights, &shape), "%s", weights->name));
  bool scores = router && router->scores == weights;
  Workload work =
      router && !scores ? routed_workload(kHopperCard, tokens, *router) : Workload{tokens};
  bool fused = scores && fuses_router(kHopperCard, shape, tokens);
  snprintf(out->text, sizeof out->text, "%s",
           fused ? "fused" : describe_kernels(shape, work).c_str());
  return ok();
}
