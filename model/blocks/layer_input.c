#include "model/blocks/layer_input.h"

#include <math.h>

void record_layer_inputs(pass *p) {
  const model_description *model = p->model;
  const layer_embeddings *from = &model->per_layer;
  p->layer_inputs = pass_take_for_step(p, sizeof(float) * p->rows * from->table->columns);
  pass_record(p,
              op_embed((embed_op){p->work, from->table, from->scale, .hidden = p->layer_inputs}));
  const float *projected =
      pass_multiply(p, from->projection, pass_as_operands(p, p->hidden, model->hidden));

  // Under the norm, the division by sqrt(hidden) only changes epsilon.
  pass_record(p, op_add_norm((add_norm_op){
                     .rows = p->rows * model->layer_count,
                     .width = from->norm->length,
                     .epsilon = model->epsilon * (float)model->hidden,
                     .hidden = p->layer_inputs,
                     .branches = {{projected, 1, .norm = from->norm}},
                     .branch_scale = 1,
                     .scalar = (float)M_SQRT1_2,
                 }));
}

static block_matrices list_matrices(const layer_block *base) {
  const layer_input_block *self = (const layer_input_block *)base;
  return (block_matrices){{{"layer inputs", "layer input gate", .weights = self->gate},
                           {"layer inputs", "layer input projection", .weights = self->output}}};
}

// The block stays whole on every rank, as it is too small to repay an all-reduce.
static void shard(layer_block *base, sharder *cutter) {
  layer_input_block *self = (layer_input_block *)base;
  sharder_cut(cutter, &self->gate, (slice_bounds){0});
  sharder_cut(cutter, &self->output, (slice_bounds){0});
}

static add_norm_branch run(const layer_block *base, pass *p) {
  const layer_input_block *self = (const layer_input_block *)base;
  int size = self->gate->rows;
  activate_op op = {p->rows, size, .gate = self->activation,
                    .ups = p->layer_inputs + (size_t)self->layer * size,
                    .up_stride = p->model->layer_count * size};
  op.sums = pass_multiply(p, self->gate, pass_as_operands(p, p->hidden, p->model->hidden));
  op.output = pass_operands(p, size);
  pass_record(p, op_activate(op));
  return pass_project_out(p, self->output, op.output);
}

const block_kind layer_input_kind = {sizeof(layer_input_block), list_matrices, NULL, shard, run};
