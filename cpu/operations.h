// The CPU backend's state, and its operations.
#pragma once

#include "base/memory.h"
#include "cpu/kernels/kernels.h"
#include "cpu/team.h"

typedef struct {
  backend interface;
  const kernels *kernels;
  team *team;
  ARRAY(void *) allocations;
  size_t used_bytes;
} cpu_backend;

static inline cpu_backend *cpu_of(backend *device) {
  return (cpu_backend *)device;
}

status cpu_place(backend *device, matrix *const *matrices, int count);

#define DECLARE_OP(KIND, name) void cpu_##name(backend *device, const name##_op *op);
FOR_EACH_OP(DECLARE_OP)

// As `cpu_linear`, but it writes only the `wanted` rows' sums. The matrix has one part.
void cpu_linear_rows(backend *device, const linear_op *op, const bool *wanted);

// Panel `index` of one part of one matrix of a placed bank.
panel placed_panel(const matrix *weights, int expert, int part, int index);

// out = rms(values) * weight, or without a weight rms(values). `out` may be `values`.
void normalize(const float *values, int length, float epsilon, const vector *weight, float *out);
