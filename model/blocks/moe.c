#include "model/blocks/moe.h"

static block_matrices list_matrices(const layer_block *base) {
  const moe_block *self = (const moe_block *)base;
  return (block_matrices){{{"router", "router", self->router, &self->routing, false},
                           {"experts", "experts' gate and up", self->gate_up, &self->routing, true},
                           {"experts", "experts' down", self->down, &self->routing, true}}};
}

// Ranks take whole experts, and each has all of the router.
static void shard(layer_block *base, sharder *cutter) {
  moe_block *self = (moe_block *)base;
  index_range *held = &self->routing.held;
  base->split = self->down->bank >= cutter->ranks;
  if (base->split) *held = deal_range(self->down->bank, 1, cutter->rank, cutter->ranks);
  sharder_cut(cutter, &self->router, (slice_bounds){0});
  sharder_cut(cutter, &self->gate_up, (slice_bounds){.bank_range = *held});
  sharder_cut(cutter, &self->down, (slice_bounds){.bank_range = *held});
}

static add_norm_branch run(const layer_block *base, pass *p) {
  const moe_block *self = (const moe_block *)base;
  size_t top_k = self->routing.top_k;
  const operand *input = pass_normalize(p, base->input_norm);
  const operand *router_input = self->router_norm ? pass_normalize(p, self->router_norm) : input;
  route_op routes = {p->rows, &self->routing,
                     .scores = pass_multiply(p, self->router, router_input)};
  routes.experts = pass_scratch(p, top_k * sizeof(int32_t));
  routes.weights = pass_scratch(p, top_k * sizeof(float));
  pass_record(p, op_route(routes));

  operand *gated = pass_operands(p, top_k * self->down->columns);
  float *sums = pass_scratch(p, top_k * self->down->rows * sizeof(float));
  pass_record(p, op_linear((linear_op){p->rows, self->gate_up, input, gated, .routes = routes}));
  pass_record(p, op_linear((linear_op){p->rows, self->down, gated, sums, .routes = routes}));

  // The add-norm weighs the experts' sums as it reads them, unless ranks must add them up first.
  if (!base->split) return (add_norm_branch){sums, (int)top_k, .weights = routes.weights};
  float *combined = pass_sums(p);
  pass_record(p,
              op_combine_experts((combine_experts_op){routes, self->down->rows, sums, combined}));
  return (add_norm_branch){combined, .addends = 1};
}

const block_kind moe_kind = {sizeof(moe_block), list_matrices, NULL, shard, run};
