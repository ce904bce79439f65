#include "model/blocks/mlp.h"

static block_matrices list_matrices(const layer_block *base) {
  const mlp_block *self = (const mlp_block *)base;
  return (block_matrices){{{"dense MLP", "dense gate and up", .weights = self->gate_up},
                           {"dense MLP", "dense down", .weights = self->down}}};
}

// Ranks take columns of `down`, and the matching rows of `gate_up`.
static void shard(layer_block *base, sharder *cutter) {
  mlp_block *self = (mlp_block *)base;
  int unit = slice_column_unit(self->down);
  base->split = self->down->columns / unit >= cutter->ranks;
  index_range own = {0};
  if (base->split) own = sharder_deal_round(cutter, self->down->columns, unit);
  sharder_cut(cutter, &self->gate_up, (slice_bounds){.rows = {own, own}});
  sharder_cut(cutter, &self->down, (slice_bounds){.columns = own});
}

// The input of `down`.
static operand *widen(const mlp_block *self, pass *p, const operand *input) {
  const matrix *up = self->gate_up;
  if (self->gelu) return pass_activate(p, UNGATED_GELU_TANH, pass_multiply(p, up, input), up->rows);
  operand *output = pass_operands(p, self->down->columns);
  pass_record(
      p, op_linear((linear_op){p->rows, up, input, output, .squares = up->gate.kind == GATE_NONE}));
  return output;
}

static add_norm_branch run(const layer_block *base, pass *p) {
  const mlp_block *self = (const mlp_block *)base;
  const operand *input = pass_block_input(p, base);
  operand *gated = widen(self, p, input);
  if (self->result_gate) {  // `down` has no bias, so its narrower input is gated instead.
    pass_record(p,
                op_sigmoid_gate((sigmoid_gate_op){p->rows, self->down->columns, gated,
                                                  .weights = self->result_gate, .input = input}));
  }
  return pass_project_out(p, self->down, gated);
}

const block_kind mlp_kind = {sizeof(mlp_block), list_matrices, NULL, shard, run};
