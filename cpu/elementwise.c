// The operations that take one number or one row at a time.
#include <string.h>

#include "cpu/operations.h"
#include "model/ops/gate.h"

static void gate_row(const void *context, int row) {
  const sigmoid_gate_op *op = context;
  float *values = (float *)op->values + (size_t)row * op->width;
  if (op->gates) {
    const float *gates = op->gates + (size_t)row * op->width;
    for (int i = 0; i < op->width; i++) values[i] *= sigmoid_of(gates[i]);
    return;
  }
  const float *input = (const float *)op->input + (size_t)row * op->weights->length;
  float sum = 0;
  for (int i = 0; i < op->weights->length; i++) sum += op->weights->placed[i] * input[i];
  float gate = sigmoid_of(sum);
  for (int i = 0; i < op->width; i++) values[i] *= gate;
}

void cpu_sigmoid_gate(backend *device, const sigmoid_gate_op *op) {
  team_run(cpu_of(device)->team, op->rows, gate_row, op);
}

static void activate_row(const void *context, int row) {
  const activate_op *op = context;
  const float *sums = op->sums + (size_t)row * op->width;
  float *output = (float *)op->output + (size_t)row * op->width;
  for (int i = 0; i < op->width; i++) {
    output[i] = op->ups ? apply_gate(op->gate, sums[i], op->ups[(size_t)row * op->up_stride + i])
                        : apply_ungated(op->ungated, sums[i]);
  }
}

void cpu_activate(backend *device, const activate_op *op) {
  team_run(cpu_of(device)->team, op->rows, activate_row, op);
}

void cpu_copy_rows(backend *device, const copy_rows_op *op) {
  (void)device;
  for (size_t row = 0; row < (size_t)op->rows; row++) {
    size_t other = op->pick[row];
    memcpy((uint8_t *)op->to + (op->scatters ? other : row) * op->row_bytes,
           (const uint8_t *)op->from + (op->scatters ? row : other) * op->row_bytes, op->row_bytes);
  }
}
