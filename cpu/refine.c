// Refinement of a scanned head, by the rules of model/head/refine.h and nucleus.h.
#include "model/head/refine.h"

#include "base/numbers.h"
#include "cpu/operations.h"
#include "model/head/nucleus.h"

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
  double *chunk_lows = NEW_ARRAY(double, chunk_count);
  float noisy_low = -INFINITY;
  for (int i = 0; i < op->head_rows; i++) {
    bounds logit = logit_bounds(op, row, i, length);
    double *low = &chunk_lows[i / REFINE_CHUNK_ROWS];
    *low = fmax(i % REFINE_CHUNK_ROWS ? *low : -INFINITY, logit.low);
    if (draws_freely(rules, op->sample.vocabulary)) {
      noisy_low = fmaxf(noisy_low, add_noise(output, logit, op->first_token + i).low);
    }
  }
  qsort(chunk_lows, chunk_count, sizeof *chunk_lows, compare_doubles);
  int leaders = leaders_needed(rules, op->sample.vocabulary);
  float leaders_low = leaders <= chunk_count ? (float)chunk_lows[chunk_count - leaders] : -INFINITY;
  free(chunk_lows);
  return floors_of(rules, op->sample.vocabulary, leaders_low, noisy_low);
}

static nucleus_forecast forecast_row(const refine_op *op, int row, float length) {
  float best = -INFINITY;
  for (int i = 0; i < op->head_rows; i++) best = fmaxf(best, scanned_logit(op, row, i));
  mass_histogram masses = {0};
  candidate leaders[SCORE_BINS];
  for (int bin = 0; bin < SCORE_BINS; bin++) leaders[bin] = no_candidate();
  for (int i = 0; i < op->head_rows; i++) {
    token_mass own = weigh_token(op, row, i, length, best);
    masses.scanned[own.bin] += own.scanned;
    masses.deficit[own.high_bin] += own.deficit;
    masses.excess[own.high_bin] += own.excess;
    leaders[own.bin] = better(make_candidate(own.noisy_logit, i), leaders[own.bin]);
  }
  return forecast_nucleus(op, row, length, best, &masses, leaders, op->head->columns);
}

static bool forecast_holds(const refine_op *op, int row, float length,
                           const nucleus_forecast *forecast, const bool *refined) {
  witness_bounds witnesses = bound_witnesses(op, row, forecast);
  double sums[EVIDENCE_KINDS] = {0};
  for (int i = 0; i < op->head_rows; i++) {
    nucleus_evidence own = {0};
    add_evidence(op, row, i, length, refined[i], &witnesses, &own);
    for (int kind = 0; kind < EVIDENCE_KINDS; kind++) sums[kind] += own.sums[kind];
  }
  nucleus_evidence all;
  for (int kind = 0; kind < EVIDENCE_KINDS; kind++) all.sums[kind] = (float)sums[kind];
  return is_proven(forecast, &all, op->sample.outputs[row].sampling.top_p);
}

void cpu_refine(backend *device, const refine_op *op) {
  bool *wanted = NEW_ARRAY(bool, op->head_rows);
  float lengths[REFINE_OUTPUT_LIMIT];
  nucleus_forecast forecasts[REFINE_OUTPUT_LIMIT];
  *op->refined_rows = 0;
  for (int row = 0; row < op->sample.rows; row++) {
    float length = lengths[row] = input_length(op, row);
    forecasts[row] = needs_forecast(op, row)
                         ? forecast_row(op, row, length)
                         : (nucleus_forecast){.floors = find_floors(op, row, length)};
    for (int i = 0; i < op->head_rows; i++) {
      if (wanted[i] || !needs_refining(op, row, i, length, forecasts[row].floors)) continue;
      wanted[i] = true;
      ++*op->refined_rows;
    }
  }
  linear_op exact = {
      .rows = op->sample.rows, .matrix = op->head, .input = op->input, .output = op->sample.sums};
  cpu_linear_rows(device, &exact, wanted);
  for (int row = 0; row < op->sample.rows; row++) {
    if (!needs_forecast(op, row)) continue;
    if (forecast_holds(op, row, lengths[row], &forecasts[row], wanted)) continue;
    cpu_linear(device, &exact);
    *op->refined_rows = op->head_rows;
    break;
  }
  free(wanted);
}
