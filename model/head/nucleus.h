// Refinement (refine.h) for top-p without top-k, which depends on every logit through their total.
//
// A token is in the nucleus if the tokens above it hold less than p of the probability. The draw
// needs that answer only for the few tokens with the highest noisy logits, and it is seldom close.
// Scanned logits are also far nearer to the stored ones than their bounds can promise. So:
//
//  1. Forecast. A histogram of the scanned logits names two witnesses: the least likely token that
//     is kept and may win, and the likeliest that is dropped but could beat it. The nearer they are
//     to the nucleus's edge, the more rows are refined.
//  2. Proof. With those rows exact and the others anywhere in their bounds, the first witness must
//     be kept and the second dropped. Any token that could beat the first must be exact and no less
//     likely than it, or else no likelier than the second.
//  3. If the proof fails, every row is refined.
//
// Only the time depends on the forecast, and the token never does.
#pragma once

#include "model/head/refine.h"
#include "model/sampling/group.h"

FORMULA bool needs_forecast(const refine_op *op, int row) {
  return uses_top_p_alone(&op->sample.outputs[row].sampling, op->sample.vocabulary);
}

FORMULA float scanned_logit(const refine_op *op, int row, int index) {
  return logit_of(op, row, index, sum_at(op, row, index));
}

// Probability, relative to that of the best scanned logit, in the bins of `score_bin`.
typedef struct {
  float scanned[SCORE_BINS];  // by the scanned logit's bin
  float deficit[SCORE_BINS];  // how much less the bounds allow, by the upper bound's bin
  float excess[SCORE_BINS];   // how much more, likewise
} mass_histogram;

// What one token adds to the histogram.
typedef struct {
  int bin;
  int high_bin;
  float scanned;
  float deficit;
  float excess;
  float noisy_logit;
} token_mass;

FORMULA token_mass weigh_token(const refine_op *op, int row, int index, float input_length,
                               float best) {
  const batch_output *output = &op->sample.outputs[row];
  float temperature = output->sampling.temperature;
  float logit = scanned_logit(op, row, index);
  bounds range = logit_bounds(op, row, index, input_length);
  float score = relative_score(logit, best, temperature);
  float high_score = relative_score(range.high, best, temperature);
  float mass = expf(score);
  token_mass result = {score_bin(score),
                       score_bin(high_score),
                       mass,
                       mass - expf(relative_score(range.low, best, temperature)),
                       expf(high_score) - mass,
                       draw_score(output, logit, op->first_token + index)};
  return result;
}

enum { NO_WITNESS = -1 };

typedef struct {
  refine_floors floors;
  int32_t kept;  // the witnesses, as rows of the head
  int32_t dropped;
} nucleus_forecast;

// Adds to each bin all later ones.
COOPERATIVE void accumulate_bins(float *bins) {
  int span = SCORE_BINS / group_size();
  float *own = bins + group_index() * span;
  for (int i = span - 2; i >= 0; i--) own[i] += own[i + 1];
  float later = group_sum_after(own[0]);
  for (int i = 0; i < span; i++) own[i] += later;
  group_sync();
}

// The last bin that holds more than `least`, or else the first.
COOPERATIVE int last_bin_over(const float *bins, float least) {
  candidate last = make_candidate(0, 0);
  SHARE_OUT(bin, SCORE_BINS) {
    if (bins[bin] > least) last = make_candidate((float)bin, bin);
  }
  return group_best(last).token;
}

// Of the bins from `from` to `to`, in either direction, the first whose leader reaches `least`.
COOPERATIVE int first_leader(const candidate *leaders, int from, int to, float least) {
  int way = from <= to ? 1 : -1;
  candidate first = make_candidate(-INFINITY, NO_WITNESS);
  SHARE_OUT(i, (to - from) * way + 1) {
    int bin = from + i * way;
    if (leaders[bin].value >= least) first = better(make_candidate((float)-i, bin), first);
  }
  return group_best(first).token;
}

// `leaders` has each bin's highest noisy logit and its row. The histogram is used up.
COOPERATIVE nucleus_forecast forecast_nucleus(const refine_op *op, int row, float input_length,
                                              float best, mass_histogram *masses,
                                              const candidate *leaders, int columns) {
  const sampling *rules = &op->sample.outputs[row].sampling;
  nucleus_forecast forecast = {{INFINITY, INFINITY}, NO_WITNESS, NO_WITNESS};
  accumulate_bins(masses->scanned);
  float outside = (1 - rules->top_p) * masses->scanned[0];
  int edge = last_bin_over(masses->scanned, outside);
  candidate winner = no_candidate();
  SHARE_OUT(bin, edge + 1) winner = better(leaders[bin], winner);
  winner = group_best(winner);
  if (!isfinite(winner.value)) return forecast;

  // The bounds cover the worst case, in which all errors line up with the input. Independent errors
  // are smaller by sqrt(columns), and `doubt` is three standard deviations of the difference
  // between two logits.
  bounds range = logit_bounds(op, row, winner.token, input_length);
  float doubt = 2 * (range.high - range.low) / sqrtf((float)columns);
  int kept_bin = first_leader(leaders, edge, 0, winner.value - doubt);
  if (kept_bin == NO_WITNESS) return forecast;
  forecast.kept = leaders[kept_bin].token;
  forecast.floors.noisy = leaders[kept_bin].value - doubt;

  // Unrefined rows may use up this share of a witness's distance from the edge. The rest is for the
  // forecast's own error.
  const float share = 0.6F;
  accumulate_bins(masses->deficit);
  int last_bin = last_bin_over(masses->deficit, share * (masses->scanned[kept_bin] - outside));
  int dropped_bin = edge + 1 < SCORE_BINS
                        ? first_leader(leaders, edge + 1, SCORE_BINS - 1, forecast.floors.noisy)
                        : NO_WITNESS;
  if (dropped_bin != NO_WITNESS) {
    forecast.dropped = leaders[dropped_bin].token;
    accumulate_bins(masses->excess);
    int bin = last_bin_over(masses->excess, share * (outside - masses->scanned[dropped_bin]));
    if (bin > last_bin) last_bin = bin;
  }
  forecast.floors.plain = fminf(bin_start((float)last_bin + 1, best, rules->temperature),
                                bin_start((float)kept_bin + 1, best, rules->temperature) - doubt);
  return forecast;
}

// The witnesses once they are refined. A missing one is at -infinity.
typedef struct {
  nucleus_forecast rows;
  bounds kept;
  bounds dropped;
  float noisy_low;  // of the kept one
} witness_bounds;

FORMULA witness_bounds bound_witnesses(const refine_op *op, int row,
                                       const nucleus_forecast *forecast) {
  witness_bounds result = {*forecast, {-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}, -INFINITY};
  if (forecast->dropped != NO_WITNESS) result.dropped = logit_bounds(op, row, forecast->dropped, 0);
  if (forecast->kept == NO_WITNESS) return result;
  result.kept = logit_bounds(op, row, forecast->kept, 0);
  result.noisy_low =
      add_noise(&op->sample.outputs[row], result.kept, op->first_token + forecast->kept).low;
  return result;
}

// Sums over all tokens. For each witness, the probability above it and the rest, in the worst case
// that the bounds allow. OBJECTIONS counts the tokens that fail the last condition of the proof.
enum { ABOVE_KEPT, REST_KEPT, ABOVE_DROPPED, REST_DROPPED, OBJECTIONS, EVIDENCE_KINDS };
typedef struct {
  float sums[EVIDENCE_KINDS];
} nucleus_evidence;

FORMULA void add_evidence(const refine_op *op, int row, int index, float input_length, bool refined,
                          const witness_bounds *witnesses, nucleus_evidence *evidence) {
  const batch_output *output = &op->sample.outputs[row];
  float temperature = output->sampling.temperature, *sums = evidence->sums;
  bounds own = logit_bounds(op, row, index, refined ? 0 : input_length);
  bounds kept = witnesses->kept, dropped = witnesses->dropped;
  if (own.high == -INFINITY) return;
  bool is_kept = index == witnesses->rows.kept, is_dropped = index == witnesses->rows.dropped;

  bool above = !is_kept && own.high > kept.low;
  float mass = expf(relative_score(above ? own.high : own.low, kept.low, temperature));
  sums[ABOVE_KEPT] += above ? mass : 0;
  sums[REST_KEPT] += above ? 0 : mass;

  above = own.low > dropped.high;
  mass =
      expf(relative_score(above ? own.low : fminf(own.high, dropped.high), kept.low, temperature));
  sums[ABOVE_DROPPED] += above ? mass : 0;
  sums[REST_DROPPED] += above ? 0 : mass;

  bool settled =
      is_kept || is_dropped
          ? refined
          : (refined && own.low >= kept.high) || own.high <= dropped.low ||
                add_noise(output, own, op->first_token + index).high < witnesses->noisy_low;
  sums[OBJECTIONS] += settled ? 0.0F : 1.0F;
}

// A sum that has overflowed proves nothing.
FORMULA bool is_proven(const nucleus_forecast *forecast, const nucleus_evidence *evidence,
                       float top_p) {
  const float slack = 0x1p-11F;  // for the rounding of these sums and of the samplers'
  const float *sums = evidence->sums;
  bool kept = sums[ABOVE_KEPT] == 0 ||
              sums[ABOVE_KEPT] / (sums[ABOVE_KEPT] + sums[REST_KEPT]) < top_p - slack;
  bool dropped = forecast->dropped == NO_WITNESS ||
                 sums[ABOVE_DROPPED] / (sums[ABOVE_DROPPED] + sums[REST_DROPPED]) > top_p + slack;
  bool finite = isfinite(sums[ABOVE_KEPT] + sums[REST_KEPT]);
  return forecast->kept != NO_WITNESS && finite && kept && dropped && sums[OBJECTIONS] == 0;
}
