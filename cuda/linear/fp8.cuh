// Large products whose inputs the model quantizes to FP8 (fp8_wgmma.cuh).
#pragma once

#include "cuda/linear/product_plan.cuh"

// Whether such a product would go to fp8_cluster.cuh, and not fp8_tiled.cuh. `routing` is NULL for
// a plain matrix.
bool takes_clusters(int tokens, const routing_spec *routing);

// What the sort of the routes leaves beside `Routing` for that kernel.
struct Fp8Routing {
  int32_t *places;   // NULL in a smaller step, or each route's place in the list, or -1
  RouteTile *tiles;  // of twice the size, with the experts' own numbers even if they are offloaded
};
Fp8Routing fp8_routing_lists(Planner &planner, const route_op &op);

// Whether a segment's product, which has this plan for 16-bit inputs, runs in FP8 instead.
bool multiplies_in_fp8(const Card &card, const matrix &weights, const Segment &segment,
                       const ProductPlan &plan, int tokens, const routing_spec *routing);

// Queues the quantizing of the inputs, and the product. `in` is complete for the tiled kernel.
Launch &plan_fp8_product(Planner &planner, const linear_op &op, const Segment &segment,
                         LaunchShape shape, const ProductArguments &in);

// Whether cuBLASLt can multiply a segment by FP8 inputs, as the model asks: with a scale for each
// row and each token.
bool library_multiplies_fp8(const matrix &weights, const Segment &segment);

// Whether a plain matrix's large products may go to cuBLASLt.
bool may_unpack(const Card &card, const matrix &weights);

// Queues the quantizing of a product's inputs, and points it at them.
void plan_library_fp8_inputs(Planner &planner, const linear_op &op, struct BlasProduct &product);

// Writes E4M3 weights out in the order of columns that those inputs have.
void (*e4m3_unpack_kernel())(UnpackArguments);
