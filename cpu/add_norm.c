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

static void add_branch(const add_norm_op *op, const add_norm_branch *branch, size_t row,
                       float *total) {
  float sums[op->width];
  memset(sums, 0, sizeof sums);
  for (size_t addend = row * branch->addends; addend < (row + 1) * branch->addends; addend++) {
    float weight = branch->weights ? branch->weights[addend] : 1;
    add_scaled(branch->sums + addend * op->width, op->width, weight, sums);
  }
  if (branch->norm) normalize(sums, op->width, op->epsilon, branch->norm, sums);
  add_scaled(sums, op->width, 1, total);
}

static void add_branches(const add_norm_op *op, size_t row, float *hidden) {
  float total[op->width];
  memset(total, 0, sizeof total);
  for (int i = 0; i < ADD_NORM_BRANCHES; i++) {
    if (op->branches[i].sums) add_branch(op, &op->branches[i], row, total);
  }
  if (op->sum_norm) normalize(total, op->width, op->epsilon, op->sum_norm, total);
#pragma omp simd
  for (int i = 0; i < op->width; i++) {
    hidden[i] = (hidden[i] + op->branch_scale * total[i]) * op->scalar;
  }
}

static void add_norm_row(const void *context, int row) {
  const add_norm_op *op = context;
  size_t width = op->width;
  float *hidden = op->hidden + (op->pick ? op->pick[row] : row) * width;
  if (op->branches[0].sums || op->branches[1].sums) add_branches(op, row, hidden);
  for (const add_norm_output *output = op->outputs; output < op->outputs + ADD_NORM_OUTPUTS;
       output++) {
    if (!output->norm) continue;
    normalize(hidden, op->width, op->epsilon, output->norm, (float *)output->values + row * width);
  }
}

void cpu_add_norm(backend *device, const add_norm_op *op) {
  team_run(cpu_of(device)->team, op->rows, add_norm_row, op);
}

static void combine_row(const void *context, int row) {
  const combine_experts_op *op = context;
  const route_op *routes = &op->routes;
  size_t top_k = routes->routing->top_k;
  float *output = op->output + (size_t)row * op->width;
  memset(output, 0, op->width * sizeof *output);
  for (size_t route = row * top_k; route < (row + 1) * top_k; route++) {
    if (routes->experts[route] == NO_EXPERT) continue;
    add_scaled(op->sums + route * op->width, op->width, routes->weights[route], output);
  }
}

void cpu_combine_experts(backend *device, const combine_experts_op *op) {
  team_run(cpu_of(device)->team, op->routes.rows, combine_row, op);
}
