// Large products whose inputs the model quantizes to FP8 (fp8_tiled.cuh).
#pragma once

#include "cuda/linear/product_plan.cuh"

// Whether a segment's product, which has this plan for 16-bit inputs, runs in FP8 instead.
// `routing` is NULL for a plain matrix.
bool multiplies_in_fp8(const Card &card, const matrix &weights, const Segment &segment,
                       const ProductPlan &plan, int tokens, const routing_spec *routing);

// Queues the quantizing of the inputs, and the product. `in` is complete for the tiled kernel.
Launch &plan_fp8_product(Planner &planner, const linear_op &op, const Segment &segment,
                         LaunchShape shape, const ProductArguments &in);
