// The planner's choices, in words.
#include <stdio.h>

#include <string>

#include "cuda/linear/fp8.cuh"

namespace {

const Card kHopperCard = {CUDA_HOPPER_CARD};

std::string describe_kernels(const matrix &source, const placed_matrix &weights, Workload work,
                             const routing_spec *routing) {
  int k_splits = plan_k_splits(kHopperCard, weights, work);
  std::string text;
  const Segment *segment = weights.segments.data();
  for (const ProductPlan &plan : plan_product(kHopperCard, weights, work, k_splits)) {
    std::string blocks = std::to_string(plan.shape.grid.x);
    text += text.empty() ? "" : " + ";
    if (plan.method == Method::kBlas
            ? library_multiplies_fp8(source, *segment)
            : multiplies_in_fp8(kHopperCard, source, *segment, plan, work.tokens, routing)) {
      text += "FP8 ";
    }
    segment++;
    text += plan.method == Method::kStream   ? "stream " + blocks
            : plan.method == Method::kPair   ? "two-segment " + blocks
            : plan.method == Method::kMedium ? "medium " + blocks
            : plan.method == Method::kTiled  ? "tiled " + blocks
                                             : "cuBLASLt";
  }
  return k_splits > 1 ? text + " in " + std::to_string(k_splits) + " splits" : text;
}

}  // namespace

status cuda_describe_product(const matrix *weights, const routing_spec *routing, bool is_router,
                             int tokens, cuda_choice *out) {
  placed_matrix shape;
  TRY(with_context(plan_segments(*weights, &shape), "%s", weights->name));
  matrix placed = *weights;
  placed.placed = &shape;
  Workload work = workload_of(
      kHopperCard,
      {.rows = tokens, .matrix = &placed, .routes = {.routing = is_router ? nullptr : routing}});
  bool fused = is_router && fuses_router(kHopperCard, shape, tokens);
  snprintf(out->text, sizeof out->text, "%s",
           fused ? "fused"
                 : describe_kernels(*weights, shape, work, is_router ? nullptr : routing).c_str());
  return ok();
}
