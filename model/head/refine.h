// Which rows of the head must be computed exactly, once a narrow copy has been scanned.
//
// A token's exact logit lies within known bounds around its scanned one, and the soft cap,
// penalties, bias and mask are all monotonic, so the bounds survive them. A token is left unrefined
// only if its upper bound is below the lower bounds of enough others that it can be neither kept
// nor drawn. Its scanned logit then can't win either, so the usual sampler gives the same token as
// the stored head. Each rank applies the rule to its own rows, which can only refine more of them.
// nucleus.h adds what top-p needs without top-k.
#pragma once

#include "model/ops/ops.h"
#include "model/sampling/formulas.h"

typedef struct {
  float low;
  float high;
} bounds;

FORMULA float sum_at(const refine_op *op, int row, int index) {
  return op->sample.sums[(size_t)row * op->head_rows + index];
}

// The adjusted logit that a sum would give the head's row `index`.
FORMULA float logit_of(const refine_op *op, int row, int index, float sum) {
  const sample_op *sample = &op->sample;
  float logit = finish_logit(sum, sample->logit_scale, sample->logit_cap);
  return adjust_logit(sample, &sample->outputs[row], logit, op->first_token + index);
}

// The bounds of that logit, if the sum may be off by `reach`.
FORMULA bounds bounds_around(const refine_op *op, int row, int index, float sum, float reach) {
  reach += 0x1p-21F * fabsf(sum);
  float ends[2] = {logit_of(op, row, index, sum - reach), logit_of(op, row, index, sum + reach)};
  float low = fminf(ends[0], ends[1]);
  float high = fmaxf(ends[0], ends[1]);
  bounds result = {low - rounding_slack(low), high + rounding_slack(high)};
  return result;
}

FORMULA bounds logit_bounds(const refine_op *op, int row, int index, float input_length) {
  return bounds_around(op, row, index, sum_at(op, row, index), op->reaches[index] * input_length);
}

// Whether the bounds can settle a sample.
FORMULA bool can_certify(const sampling *rules, int vocabulary) {
  return !uses_top_p_alone(rules, vocabulary) || rules->min_p == 0;
}

// With no filter, any token may win by its noise.
FORMULA bool draws_freely(const sampling *rules, int vocabulary) {
  return rules->temperature > 0 && !uses_top_k(rules, vocabulary) && rules->min_p == 0;
}

FORMULA bounds add_noise(const batch_output *output, bounds logit, int token) {
  float temperature = output->sampling.temperature;
  float noise = token_noise(output, token);
  float slack = temperature * rounding_slack(noise);
  bounds result = {noisy_logit(logit.low, temperature, noise) - slack,
                   noisy_logit(logit.high, temperature, noise) + slack};
  return result;
}

// A row is refined if its upper bound reaches `plain`, or with its Gumbel noise reaches `noisy`.
typedef struct {
  float plain;
  float noisy;
} refine_floors;

// How many of the best tokens must be known exactly. The `leaders_low` of `floors_of` is a value
// that at least this many lower bounds reach.
FORMULA int leaders_needed(const sampling *rules, int vocabulary) {
  return uses_top_k(rules, vocabulary) ? rules->top_k : 1;
}

FORMULA refine_floors floors_of(const sampling *rules, int vocabulary, float leaders_low,
                                float best_noisy_low) {
  refine_floors floors = {leaders_low, draws_freely(rules, vocabulary) ? best_noisy_low : INFINITY};
  if (rules->temperature > 0 && !uses_top_k(rules, vocabulary) && rules->min_p > 0) {
    float span = rules->temperature * logf(rules->min_p);
    floors.plain += span - rounding_slack(span);
  }
  return floors;
}

// Whether upper bounds, as they are and with their noise, reach the floors.
FORMULA bool reaches_floors(float high, float noisy_high, refine_floors floors) {
  return high > -INFINITY && (high >= floors.plain || noisy_high >= floors.noisy);
}

FORMULA bool needs_refining(const refine_op *op, int row, int index, float input_length,
                            refine_floors floors) {
  bounds logit = logit_bounds(op, row, index, input_length);
  float noisy_high = floors.noisy < INFINITY
                         ? add_noise(&op->sample.outputs[row], logit, op->first_token + index).high
                         : -INFINITY;
  return reaches_floors(logit.high, noisy_high, floors);
}

// `leaders_low` is chosen among the best lower bounds of chunks of this many rows.
enum { REFINE_CHUNK_ROWS = 256 };
