#include "model/blocks/moe.h"

static block_matrices list_matrices(const layer_block *base) {
  const moe_block *self = (const moe_block *)base;
  return (block_matrices){{{"router", "router", self->router, &self->routing, false},
                           {"experts", "experts' gate and up", self->gate_up, &self->routing, true},
                           {"experts", "experts' down", self->down, &self->routing, true},
                           {"latent", "experts' input", .weights = self->to_latent},
                           {"latent", "experts' output", .weights = self->from_latent}}};
}

// Ranks take whole experts, and each has all of the router.
static void shard(layer_block *base, sharder *cutter) {
  moe_block *self = (moe_block *)base;
  index_range *held = &self->routing.held;
  base->split = self->down->bank >= cutter->ranks;
  if (base->split) *held = deal_range(self->down->bank, 1, cutter->rank, cutter->ranks);
  sharder_cut(cutter, &self->router, (slice_bounds){0});
  sharder_cut(cutter, &self->to_latent, (slice_bounds){0});
  sharder_cut(cutter, &self->from_latent, (slice_bounds){0});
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

  int width = self->down->rows;
  if (self->to_latent) input = pass_as_operands(p, pass_multiply(p, self->to_latent, input), width);
  operand *gated = pass_operands(p, top_k * self->down->columns);
  pass_record(p, op_linear((linear_op){p->rows, self->gate_up, input, gated, routes,
                                       .squares = self->gate_up->gate.kind == GATE_NONE}));
  float *sums = pass_scratch(p, top_k * width * sizeof(float));

  // The add-norm applies the routing weights as it reads the experts' sums, unless an all-reduce or
  // `from_latent` needs them combined first. In a large step those sums are most of what it reads,
  // so they are written as operands (BF16 on a GPU).
  bool weighs = !base->split && !self->from_latent;
  bool rounds = weighs && p->rows >= LEAST_ROUNDED_ROWS && self->down->part_count == 1;
  pass_record(p,
              op_linear((linear_op){p->rows, self->down, gated, sums, routes, .rounds = rounds}));
  if (weighs) return (add_norm_branch){sums, (int)top_k, routes.weights, .rounded = rounds};
  float *combined = self->from_latent ? pass_scratch(p, width * sizeof(float)) : pass_sums(p);
  pass_record(p, op_combine_experts((combine_experts_op){routes, width, sums, combined}));
  if (self->from_latent)
    return pass_project_out(p, self->from_latent, pass_as_operands(p, combined, width));
  return (add_norm_branch){combined, .addends = 1};
}

const block_kind moe_kind = {sizeof(moe_block), list_matrices, NULL, shard, run};
