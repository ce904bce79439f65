#include "model/run/pass.h"

#include <assert.h>

#include "base/numbers.h"
#include "model/parallel/rank_comm.h"

enum { ALIGNMENT_BYTES = 256 };  // cuBLASLt's fastest kernels ask for it.

void recording_restart(recording *self) {
  self->ops.count = 0;
  for (int i = 0; i < ARENA_COUNT; i++) self->arenas[i].used_bytes = 0;
}

static void *take_next(arena *self, size_t size_bytes) {
  uintptr_t taken = self->start + self->used_bytes;
  self->used_bytes += size_bytes;
  self->peak_bytes = MAX(self->peak_bytes, self->used_bytes);
  return (void *)taken;  // NOLINT(performance-no-int-to-ptr): sizing has no memory to point into
}

void *arena_take(arena *self, size_t size_bytes) {
  return take_next(self, ROUND_UP(size_bytes, ALIGNMENT_BYTES));
}

void *pass_take_for_step(const pass *self, size_t size_bytes) {
  return arena_take(&self->shared->arenas[ARENA_STEP], size_bytes);
}

// A buffer with the shape of the residual stream.
static void *take_stream(const pass *self, size_t item_bytes) {
  return pass_take_for_step(self, item_bytes * self->rows * self->model->hidden);
}

pass pass_begin(recording *shared, const model_description *model, const batch *work) {
  pass self = {shared, model, work, .rows = work->token_count};
  self.hidden = take_stream(&self, sizeof(float));
  return self;
}

void pass_record(pass *self, any_op op) {
  ARRAY_PUSH(&self->shared->ops, op);
}

void pass_add_norm(pass *self, add_norm_op op) {
  op.width = self->model->hidden;
  op.epsilon = self->model->epsilon;
  op.hidden = self->hidden;
  op.branch_scale = self->model->branch_scale;
  self->add_norm_at = self->shared->ops.count;
  pass_record(self, op_add_norm(op));
  self->shared->arenas[ARENA_SUMS].used_bytes = self->shared->arenas[ARENA_SCRATCH].used_bytes = 0;
}

const operand *pass_normalize(pass *self, const vector *norm) {
  add_norm_output *outputs = self->shared->ops.items[self->add_norm_at].add_norm.outputs;
  int i = 0;
  while (outputs[i].norm && outputs[i].norm != norm) i++;
  assert(i < ADD_NORM_OUTPUTS);
  if (!self->normalized[i]) self->normalized[i] = take_stream(self, self->shared->operand_bytes);
  outputs[i] = (add_norm_output){norm, self->normalized[i]};
  return outputs[i].values;
}

void pass_layer_norm(pass *self, const float *from, const vector *weight, const vector *bias,
                     row_output to) {
  pass_record(self, op_layer_norm((layer_norm_op){to, from, self->model->epsilon, weight->placed,
                                                  bias->placed}));
}

const operand *pass_block_input(pass *self, const layer_block *block) {
  if (!block->input_bias) return pass_normalize(self, block->input_norm);
  int width = self->model->hidden;
  row_output to = {self->rows, width, width, .operands = pass_operands(self, width)};
  pass_layer_norm(self, self->hidden, block->input_norm, block->input_bias, to);
  return to.operands;
}

void *pass_scratch(pass *self, size_t row_bytes) {
  return arena_take(&self->shared->arenas[ARENA_SCRATCH], row_bytes * self->rows);
}

operand *pass_operands(pass *self, size_t width) {
  return pass_scratch(self, self->shared->operand_bytes * width);
}

float *pass_sums(pass *self) {
  arena *sums = &self->shared->arenas[ARENA_SUMS];
  size_t offset_bytes = sums->used_bytes;
  float *taken = take_next(sums, sizeof(float) * self->rows * self->model->hidden);
  char *window = rank_comm_window(self);
  return window ? (float *)(window + offset_bytes) : taken;
}

void pass_multiply_into(pass *self, const matrix *weights, const operand *input, void *output) {
  pass_record(self, op_linear((linear_op){self->rows, weights, input, .output = output}));
}

void *pass_multiply(pass *self, const matrix *weights, const operand *input) {
  void *output = weights->gate.kind == GATE_NONE ? pass_scratch(self, sizeof(float) * weights->rows)
                                                 : pass_operands(self, weights->rows / 2);
  pass_multiply_into(self, weights, input, output);
  return output;
}

operand *pass_rms_norm(pass *self, const float *sums, int width, const vector *norm,
                       float epsilon) {
  operand *output = pass_operands(self, width);
  gather_part from = {sums, self->rows, .norm = norm};
  pass_record(
      self, op_gather((gather_op){self->rows, width, width, epsilon, {from}, .operands = output}));
  return output;
}

operand *pass_as_operands(pass *self, const float *sums, int width) {
  return pass_rms_norm(self, sums, width, NULL, 0);
}

operand *pass_activate(pass *self, ungated_kind kind, const float *sums, int width) {
  operand *output = pass_operands(self, width);
  pass_record(self, op_activate((activate_op){self->rows, width, sums, output, .ungated = kind}));
  return output;
}

add_norm_branch pass_project_out(pass *self, const matrix *weights, const operand *input) {
  float *sums = pass_sums(self);
  pass_multiply_into(self, weights, input, sums);
  return (add_norm_branch){sums, .addends = 1};
}
