#include <math.h>

#include "cpu/operations.h"

static void normalize_row(const void *context, int row) {
  const qk_norm_op *op = context;
  float *values = op->qkv + (size_t)row * op->width;
  for (int part = 0; part < QK_PARTS; part++) {
    const vector *weights = op->spec->weights[part];
    float *mean_square = &op->mean_squares[row * QK_PARTS + part];
    if (op->measures) {
      float squares = 0;
      for (int i = 0; i < weights->length; i++) squares += values[i] * values[i];
      *mean_square = squares * op->spec->shares[part];
    }
    if (op->scales) {
      float factor = 1 / sqrtf(*mean_square + op->epsilon);
      for (int i = 0; i < weights->length; i++) values[i] *= factor * weights->placed[i];
    }
    values += weights->length;
  }
}

void cpu_qk_norm(backend *device, const qk_norm_op *op) {
  team_run(cpu_of(device)->team, op->rows, normalize_row, op);
}
