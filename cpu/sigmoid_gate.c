#include "cpu/operations.h"

static void gate_row(const void *context, int row) {
  const sigmoid_gate_op *op = context;
  float *values = (float *)op->values + (size_t)row * op->width;
  if (op->gates) {
    const float *gates = op->gates + (size_t)row * op->width;
    for (int i = 0; i < op->width; i++) values[i] *= sigmoid_affinity(gates[i]);
    return;
  }
  const float *input = (const float *)op->input + (size_t)row * op->weights->length;
  float sum = 0;
  for (int i = 0; i < op->weights->length; i++) sum += op->weights->placed[i] * input[i];
  float gate = sigmoid_affinity(sum);
  for (int i = 0; i < op->width; i++) values[i] *= gate;
}

void cpu_sigmoid_gate(backend *device, const sigmoid_gate_op *op) {
  team_run(cpu_of(device)->team, op->rows, gate_row, op);
}
