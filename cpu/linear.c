// Matrix products (linear_op). Output rows are sorted into *bundles* that use the same matrix of
// the bank. A thread then takes one panel of weights (kernels/kernels.h) for one bundle, so that it
// dequantizes each weight once for many tokens.
#include <string.h>

#include "base/numbers.h"
#include "cpu/operations.h"
#include "model/ops/gate.h"

enum { BUNDLE_ROWS = 128 };

typedef struct {
  int expert;
  int count;
  int rows[BUNDLE_ROWS];
} bundle;

typedef struct {
  const linear_op *op;
  const bool *wanted;  // NULL: all rows
  const kernels *kernels;
  int output_rows;
  int rows_per_input;
  int bundle_count;
  bundle *bundles;
  int panel_count;                     // for each bundle; a gate's and an up's count as one
  float *prepared[MATRIX_PART_LIMIT];  // NULL, or the input of each output row as a part takes it
} product;

static int expert_of(const product *job, int row) {
  return job->op->routes.routing ? job->op->routes.experts[row] : 0;
}

static const float *input_of(const product *job, int row) {
  return (const float *)job->op->input +
         (size_t)(row / job->rows_per_input) * job->op->matrix->columns;
}

static void make_bundles(product *job) {
  int bank = job->op->matrix->bank;
  // One partly filled bundle for each matrix in use, and the full ones.
  job->bundles = NEW_ARRAY(bundle, MIN(bank, job->output_rows) + job->output_rows / BUNDLE_ROWS);
  bundle **latest = NEW_ARRAY(bundle *, bank);
  for (int row = 0; row < job->output_rows; row++) {
    int expert = expert_of(job, row);
    if (expert == NO_EXPERT) continue;
    if (!latest[expert] || latest[expert]->count == BUNDLE_ROWS) {
      latest[expert] = &job->bundles[job->bundle_count++];
      latest[expert]->expert = expert;
    }
    latest[expert]->rows[latest[expert]->count++] = row;
  }
  free(latest);
}

// NULL if the part takes its inputs as they are.
static float *prepare_inputs(const product *job, const matrix_part *part) {
  if (!part->order && !part->activations_asked) return NULL;
  size_t columns = job->op->matrix->columns;
  float *prepared = NEW_ARRAY(float, job->output_rows *columns);
  for (int row = 0; row < job->output_rows; row++) {
    if (expert_of(job, row) == NO_EXPERT) continue;
    const int32_t *order = part->order ? part->order + expert_of(job, row) * columns : NULL;
    float *own = prepared + row * columns;
    const float *input = input_of(job, row);
    for (size_t k = 0; k < columns; k++) own[k] = input[order ? (size_t)order[k] : k];
    if (part->activations_asked) activations_round(part->activations, (int)columns, own);
  }
  return prepared;
}

static int panels_in(const product *job, int part) {
  return DIVIDE_UP(job->op->matrix->parts[part].rows, job->kernels->panel_rows);
}

// A panel's sums for a bundle, with their biases.
typedef struct {
  int first;  // of the matrix's rows
  int width;
  _Alignas(64) float values[BUNDLE_ROWS * PANEL_ROW_LIMIT];  // [bundle rows][panel rows]
} panel_sums;

static void sum_panel(const product *job, const bundle *rows, int part, int index,
                      panel_sums *sums) {
  const matrix *weights = job->op->matrix;
  int panel_rows = job->kernels->panel_rows;
  sums->first = index * panel_rows;
  sums->width = MIN(panel_rows, weights->parts[part].rows - sums->first);
  for (int earlier = 0; earlier < part; earlier++) sums->first += weights->parts[earlier].rows;

  const float *inputs[BUNDLE_ROWS];
  const float *prepared = job->prepared[part];
  for (int i = 0; i < rows->count; i++) {
    int row = rows->rows[i];
    inputs[i] = prepared ? prepared + (size_t)row * weights->columns : input_of(job, row);
  }
  panel encoded = placed_panel(weights, rows->expert, part, index);
  job->kernels->multiply(&encoded, inputs, rows->count, sums->values);

  if (!weights->bias) return;
  const float *bias = weights->bias + (size_t)rows->expert * weights->rows + sums->first;
  for (int i = 0; i < rows->count; i++) {
    for (int n = 0; n < sums->width; n++) sums->values[i * panel_rows + n] += bias[n];
  }
}

static void run_panel(const void *context, int item) {
  const product *job = context;
  const matrix *weights = job->op->matrix;
  const bundle *rows = &job->bundles[item / job->panel_count];
  int index = item % job->panel_count;
  int part = 0;
  while (index >= panels_in(job, part)) index -= panels_in(job, part++);

  int first = index * job->kernels->panel_rows;
  int width = MIN(job->kernels->panel_rows, weights->rows - first);
  if (job->wanted && !memchr(job->wanted + first, true, width)) return;

  bool gated = weights->gate.kind != GATE_NONE;
  panel_sums sums, ups;
  sum_panel(job, rows, part, index, &sums);
  if (gated) sum_panel(job, rows, 1, index, &ups);
  size_t output_width = gated ? weights->rows / 2 : weights->rows;
  for (int i = 0; i < rows->count; i++) {
    float *output = (float *)job->op->output + rows->rows[i] * output_width + sums.first;
    const float *sum = sums.values + i * job->kernels->panel_rows;
    const float *up = ups.values + i * job->kernels->panel_rows;
    if (gated) {
      for (int n = 0; n < sums.width; n++) output[n] = apply_gate(weights->gate, sum[n], up[n]);
    } else if (job->op->squares) {
      for (int n = 0; n < sums.width; n++) output[n] = squared_relu(sum[n]);
    } else if (job->op->adds) {
      for (int n = 0; n < sums.width; n++) output[n] += sum[n];
    } else if (job->wanted) {
      for (int n = 0; n < sums.width; n++) {
        if (job->wanted[sums.first + n]) output[n] = sum[n];
      }
    } else {
      memcpy(output, sum, sums.width * sizeof *sum);
    }
  }
}

void cpu_linear(backend *device, const linear_op *op) {
  cpu_linear_rows(device, op, NULL);
}

void cpu_linear_rows(backend *device, const linear_op *op, const bool *wanted) {
  cpu_backend *self = cpu_of(device);
  const matrix *weights = op->matrix;
  bool gated = weights->gate.kind != GATE_NONE;
  int top_k = linear_fan_out(op);
  product job = {
      .op = op,
      .wanted = wanted,
      .kernels = self->kernels,
      .output_rows = op->rows * top_k,
      .rows_per_input = linear_activates(op) ? top_k : 1,
  };
  make_bundles(&job);
  for (int part = 0; part < weights->part_count; part++) {
    if (part == 0 || !gated) job.panel_count += panels_in(&job, part);
    job.prepared[part] = prepare_inputs(&job, &weights->parts[part]);
  }
  team_run(self->team, job.bundle_count * job.panel_count, run_panel, &job);
  for (int part = 0; part < MATRIX_PART_LIMIT; part++) free(job.prepared[part]);
  free(job.bundles);
}
