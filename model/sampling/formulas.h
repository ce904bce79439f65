// The arithmetic of sampling.h. The CPU's sampler, the GPU's and the one across ranks differ only
// in how they search the vocabulary: all get their numbers from here, and so draw the same token.
#pragma once

#include <math.h>

#include "model/ops/formula.h"
#include "model/sampling/sample_op.h"

// A non-finite sum stays non-finite.
FORMULA float finish_logit(float sum, float scale, float cap) {
  return cap > 0 && fabsf(sum) < INFINITY ? cap * tanhf(sum * scale / cap) : sum * scale;
}

// A margin for rounding: the soft cap's, which makes it not quite monotonic, and the samplers' own.
FORMULA float rounding_slack(float magnitude) {
  return fabsf(magnitude) < INFINITY ? 0x1p-16F * (1 + fabsf(magnitude)) : 0;
}

FORMULA float penalize(const sampling *rules, float logit, uint32_t seen) {
  if (!seen) return logit;
  logit = logit > 0 ? logit / rules->repetition_penalty : logit * rules->repetition_penalty;
  uint32_t generated = seen / SEEN_GENERATED;
  if (!generated) return logit;
  return logit - rules->presence_penalty - (float)generated * rules->frequency_penalty;
}

// A row that follows drafts counts them as generated, though they are not yet committed.
FORMULA uint32_t times_seen(const sample_op *op, const batch_output *output, int token) {
  uint32_t seen = op->slots.token_counts[(size_t)output->slot * op->vocabulary + token];
  for (int i = 1; i <= output->drafts_before; i++) {
    if (op->slots.cursors[output->slot].tokens[i] == token) seen += SEEN_GENERATED;
  }
  return seen;
}

// Step 1 of sampling.h. A dropped token's logit is -infinity.
FORMULA float adjust_logit(const sample_op *op, const batch_output *output, float logit,
                           int token) {
  if (output->adjustments & ADJUST_PENALTIES) {
    logit = penalize(&output->sampling, logit, times_seen(op, output, token));
  }
  if (output->adjustments & ADJUST_BIASES) {
    logit += op->slots.biases[(size_t)output->slot * op->vocabulary + token];
  }
  size_t word = (size_t)output->mask_row * MASK_WORDS(op->vocabulary) + token / 32;
  bool dropped = output->adjustments & ADJUST_MASK && !(op->slots.masks[word] >> token % 32 & 1);
  return dropped ? -INFINITY : logit;
}

FORMULA bool uses_top_k(const sampling *rules, int vocabulary) {
  return rules->temperature > 0 && rules->top_k > 0 && rules->top_k < vocabulary;
}

FORMULA bool uses_top_p_alone(const sampling *rules, int vocabulary) {
  return rules->temperature > 0 && rules->top_p < 1 && !uses_top_k(rules, vocabulary);
}

// The log of a token's probability over the best one's. It is at most 0, so that no temperature
// makes it overflow upward.
FORMULA float relative_score(float logit, float best_logit, float temperature) {
  float gap = logit - best_logit;
  return (logit == best_logit ? 0 : gap) / temperature;
}

// Histograms of probability have bins of equal width in that score, from the best token down. The
// last takes the rest, which are too unlikely for any noise to draw.
enum { SCORE_BINS = 1024, BINS_PER_UNIT = 32 };

FORMULA int score_bin(float score) {
  return (int)fminf(fmaxf(-score * (float)BINS_PER_UNIT, 0), SCORE_BINS - 1);
}

// The logit at which a bin starts.
FORMULA float bin_start(float bin, float best_logit, float temperature) {
  return fmaf(-temperature, bin / (float)BINS_PER_UNIT, best_logit);
}

// The least logit that min-p keeps: -infinity where it is off.
FORMULA float min_p_floor(const sampling *rules, float best_logit) {
  return fmaf(rules->temperature, logf(rules->min_p), best_logit);
}

FORMULA uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31);
}

// 32 random bits for one candidate at one position.
FORMULA uint32_t noise_bits(uint64_t seed, int32_t position, int32_t token) {
  uint64_t counter = (uint64_t)(uint32_t)position << 32 | (uint32_t)token;
  return (uint32_t)(scramble(scramble(seed) + (counter + 1) * 0x9e3779b97f4a7c15U) >> 32);
}

// Standard Gumbel noise, finite for all bits. The large values, which win, come from `tail` near 0,
// where a float is most precise. `tail` is kept below 1, where the noise would be infinite.
FORMULA float gumbel_noise(uint32_t bits) {
  float tail = fminf(((float)bits + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-tail));
}

// Step 4 of sampling.h: of the tokens that the filters keep, the highest of these is drawn. Scaling
// the noise, not the logit, keeps it finite at the smallest temperatures.
FORMULA float noisy_logit(float logit, float temperature, float noise) {
  return fmaf(temperature, noise, logit);
}

FORMULA float token_noise(const batch_output *output, int token) {
  return gumbel_noise(noise_bits(output->sampling.seed, output->position, token));
}

FORMULA float draw_score(const batch_output *output, float logit, int token) {
  return noisy_logit(logit, output->sampling.temperature, token_noise(output, token));
}
