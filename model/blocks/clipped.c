#include "model/blocks/clipped.h"

// Records a product, whose rows of sums go `stride` apart.
static void multiply(const clipped_linear *self, pass *p, const operand *input, float *to,
                     int stride) {
  arena *scratch = &p->shared->arenas[ARENA_SCRATCH];
  size_t used_bytes = scratch->used_bytes;
  int columns = self->weights->columns;
  operand *clipped = pass_operands(p, columns);
  pass_record(p, op_clamp((clamp_op){{p->rows, columns, columns, .operands = clipped},
                                     .operands = input,
                                     self->input_least,
                                     self->input_most}));
  const float *sums = pass_multiply(p, self->weights, clipped);
  pass_record(p, op_clamp((clamp_op){{p->rows, self->weights->rows, stride, .floats = to},
                                     .floats = sums,
                                     .least = self->output_least,
                                     self->output_most}));
  scratch->used_bytes = used_bytes;
}

static add_norm_branch project_out(const clipped_linear *self, pass *p, const operand *input) {
  float *sums = pass_sums(p);
  multiply(self, p, input, sums, self->weights->rows);
  return (add_norm_branch){sums, .addends = 1};
}

static operand *attend(const clipped_attention_block *self, pass *p, const operand *input,
                       bool stores_only) {
  int width = attention_input_width(&self->base.spec);
  float *qkv = pass_scratch(p, sizeof(float) * width);
  for (int i = 0, column = 0; i < 3; column += self->qkv[i++].weights->rows) {
    multiply(&self->qkv[i], p, input, qkv + column, width);
  }
  return attention_attend(&self->base, p, qkv, stores_only);
}

void clipped_attention_store(const clipped_attention_block *self, pass *p, const operand *input) {
  attend(self, p, input, true);
}

static add_norm_branch run_attention(const layer_block *base, pass *p) {
  const clipped_attention_block *self = (const clipped_attention_block *)base;
  return project_out(&self->output, p, attend(self, p, pass_block_input(p, base), false));
}

static add_norm_branch run_mlp(const layer_block *base, pass *p) {
  const clipped_mlp_block *self = (const clipped_mlp_block *)base;
  const operand *input = pass_block_input(p, base);
  int width = self->gate.weights->rows;
  float *gates = pass_scratch(p, sizeof(float) * width);
  float *ups = pass_scratch(p, sizeof(float) * width);
  operand *gated = pass_operands(p, width);
  multiply(&self->gate, p, input, gates, width);
  multiply(&self->up, p, input, ups, width);
  pass_record(p, op_activate((activate_op){p->rows, width, gates, gated, self->activation, ups,
                                           .up_stride = width}));
  return project_out(&self->down, p, gated);
}

const block_kind clipped_attention_kind = {sizeof(clipped_attention_block), .run = run_attention};
const block_kind clipped_mlp_kind = {sizeof(clipped_mlp_block), .run = run_mlp};
