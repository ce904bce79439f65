// The operations of model/ops/vision.h, a row at a time.
#include <math.h>

#include "cpu/operations.h"

static float *row_of(const row_output *to, size_t row) {
  return (to->floats ? to->floats : (float *)to->operands) + row * to->stride;
}

#define DEFINE_FORMULA_OP(KIND, name)                                        \
  static void name##_row(const void *context, int row) {                     \
    const name##_op *op = context;                                           \
    float *to = row_of(&op->to, row);                                        \
    for (int i = 0; i < op->to.width; i++) to[i] = name##_value(op, row, i); \
  }                                                                          \
  void cpu_##name(backend *device, const name##_op *op) {                    \
    team_run(cpu_of(device)->team, op->to.rows, name##_row, op);             \
  }
FOR_EACH_FORMULA_OP(DEFINE_FORMULA_OP)

static void layer_norm_row(const void *context, int row) {
  const layer_norm_op *op = context;
  int width = op->to.width;
  const float *from = op->from + (size_t)row * width;
  float *to = row_of(&op->to, row);
  double sum = 0;
  for (int i = 0; i < width; i++) sum += from[i];
  float mean = (float)(sum / width);
  for (int i = 0; i < width; i++) to[i] = from[i] - mean;
  normalize(to, width, op->epsilon, NULL, to);
  for (int i = 0; i < width; i++) to[i] = to[i] * op->weight[i] + op->bias[i];
}

void cpu_layer_norm(backend *device, const layer_norm_op *op) {
  team_run(cpu_of(device)->team, op->to.rows, layer_norm_row, op);
}
