#include <math.h>
#include <string.h>

#include "cpu/operations.h"

void normalize(const float *values, int length, float epsilon, const vector *weight, float *out) {
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < length; i++) squares += (double)values[i] * values[i];
  float factor = (float)(1 / sqrt(squares / length + epsilon));
#pragma omp simd
  for (int i = 0; i < length; i++) out[i] = values[i] * factor;
  if (!weight) return;
#pragma omp simd
  for (int i = 0; i < length; i++) out[i] *= weight->placed[i];
}

static void add_scaled(const float *values, int length, float scale, float *sums) {
#pragma omp simd
  for (int i = 0; i < length; i++) sums[i] += scale * values[i];
}

static void add_branch(const join_op *op, const join_branch *branch, size_t row, float *total) {
  float sums[op->width];
  memset(sums, 0, sizeof sums);
  for (size_t term = row * branch->terms; term < (row + 1) * branch->terms; term++) {
    float weight = branch->weights ? branch->weights[term] : 1;
    add_scaled(branch->sums + term * op->width, op->width, weight, sums);
  }
  if (branch->norm) normalize(sums, op->width, op->epsilon, branch->norm, sums);
  add_scaled(sums, op->width, 1, total);
}

static void add_branches(const join_op *op, size_t row, float *hidden) {
  float total[op->width];
  memset(total, 0, sizeof total);
  for (int i = 0; i < JOIN_BRANCHES; i++) {
    if (op->branches[i].sums) add_branch(op, &op->branches[i], row, total);
  }
  if (op->sum_norm) normalize(total, op->width, op->epsilon, op->sum_norm, total);
#pragma omp simd
  for (int i = 0; i < op->width; i++) {
    hidden[i] = (hidden[i] + op->branch_scale * total[i]) * op->scalar;
  }
}

static void join_row(const void *context, int row) {
  const join_op *op = context;
  size_t width = op->width;
  float *hidden = op->hidden + (op->pick ? op->pick[row] : row) * width;
  if (op->branches[0].sums || op->branches[1].sums) add_branches(op, row, hidden);
  for (const join_output *output = op->outputs; output < op->outputs + JOIN_OUTPUTS; output++) {
    if (!output->norm) continue;
    normalize(hidden, op->width, op->epsilon, output->norm, (float *)output->values + row * width);
  }
}

void cpu_join(backend *device, const join_op *op) {
  team_run(cpu_of(device)->team, op->rows, join_row, op);
}

static void blend_row(const void *context, int row) {
  const blend_op *op = context;
  const route_op *routes = op->routes;
  size_t top_k = routes->router->top_k;
  float *output = op->output + (size_t)row * op->width;
  memset(output, 0, op->width * sizeof *output);
  for (size_t route = row * top_k; route < (row + 1) * top_k; route++) {
    if (routes->experts[route] == NO_EXPERT) continue;
    add_scaled(op->sums + route * op->width, op->width, routes->weights[route], output);
  }
}

void cpu_blend(backend *device, const blend_op *op) {
  team_run(cpu_of(device)->team, op->routes->rows, blend_row, op);
}
