// Refinement of a scanned head, by the rule of model/head/refine.h.
#include "model/head/refine.h"

#include "base/numbers.h"
#include "cpu/operations.h"

static int descending(const void *a, const void *b) {
  float first = *(const float *)a, second = *(const float *)b;
  return (first < second) - (first > second);
}

static float input_length(const refine_op *op, int row) {
  const float *input = (const float *)op->input + (size_t)row * op->head->columns;
  double squares = 0;
  for (int k = 0; k < op->head->columns; k++) squares += (double)input[k] * input[k];
  return (float)sqrt(squares);
}

static refine_floors find_floors(const refine_op *op, int row, float length) {
  const batch_output *output = &op->sample.outputs[row];
  const sampling *rules = &output->sampling;
  int chunk_count = DIVIDE_UP(op->head_rows, REFINE_CHUNK_ROWS);
  float *chunk_lows = NEW_ARRAY(float, chunk_count);
  float noisy_low = -INFINITY;
  for (int i = 0; i < op->head_rows; i++) {
    bounds logit = logit_bounds(op, row, i, length);
    float *low = &chunk_lows[i / REFINE_CHUNK_ROWS];
    *low = fmaxf(i % REFINE_CHUNK_ROWS ? *low : -INFINITY, logit.low);
    if (draws_freely(rules, op->sample.vocabulary)) {
      noisy_low = fmaxf(noisy_low, add_noise(output, logit, op->first_token + i).low);
    }
  }
  qsort(chunk_lows, chunk_count, sizeof *chunk_lows, descending);
  int leaders = leaders_needed(rules, op->sample.vocabulary);
  float leaders_low = leaders <= chunk_count ? chunk_lows[leaders - 1] : -INFINITY;
  free(chunk_lows);
  return floors_of(rules, op->sample.vocabulary, leaders_low, noisy_low);
}

void cpu_refine(backend *device, const refine_op *op) {
  bool *wanted = NEW_ARRAY(bool, op->head_rows);
  *op->refined_rows = 0;
  for (int row = 0; row < op->sample.rows; row++) {
    float length = input_length(op, row);
    refine_floors floors = find_floors(op, row, length);
    for (int i = 0; i < op->head_rows; i++) {
      if (wanted[i] || !needs_refining(op, row, i, length, floors)) continue;
      wanted[i] = true;
      ++*op->refined_rows;
    }
  }
  linear_op exact = {
      .rows = op->sample.rows, .matrix = op->head, .input = op->input, .output = op->sample.sums};
  cpu_linear_rows(device, &exact, wanted);
  free(wanted);
}
