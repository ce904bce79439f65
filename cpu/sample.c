// Sampling as model/sampling.h defines it, in a few passes over a row and without sorting.
#include <string.h>

#include "base/numbers.h"
#include "cpu/operations.h"
#include "model/formulas.h"

typedef struct {
  int32_t token;
  float score;  // (logit - the best logit) / temperature, so at most 0
} candidate;

typedef struct {
  candidate *items;  // in the order of their tokens
  int count;
} candidates;

static float highest_of(const float *values, int count) {
  float highest = -INFINITY;
#pragma omp simd reduction(max : highest)
  for (int i = 0; i < count; i++) highest = values[i] > highest ? values[i] : highest;
  return highest;
}

static int first_equal(const float *values, int count, float wanted) {
  int i = 0;
  while (i < count - 1 && values[i] != wanted) i++;
  return i;
}

// Turns sums into logits. Returns the log of the softmax's divisor, or NaN if one is not finite.
static double finish_logits(const sample_op *op, float *logits) {
  for (int i = 0; i < op->vocabulary; i++) {
    logits[i] = finish_logit(logits[i], op->logit_scale, op->logit_cap);
    if (!isfinite(logits[i])) return NAN;
  }
  float highest = highest_of(logits, op->vocabulary);
  double total = 0;
  for (int i = 0; i < op->vocabulary; i++) total += expf(logits[i] - highest);
  return highest + log(total);
}

// Grows as the score falls.
static uint32_t depth_of(candidate item) {
  uint32_t bits;
  memcpy(&bits, &item.score, sizeof bits);
  return bits & INT32_MAX;
}

static double count_one(candidate item) {
  (void)item;
  return 1;
}

static double likelihood(candidate item) {
  return expf(item.score);
}

static void drop_deeper(candidates *kept, int shift, uint32_t last) {
  int count = 0;
  for (int i = 0; i < kept->count; i++) {
    candidate item = kept->items[i];
    kept->items[count] = item;
    count += depth_of(item) >> shift <= last;
  }
  kept->count = count;
}

// Keeps the fewest best candidates whose weights reach `goal`, and their equals. The depth of the
// last is found digit by digit, each from a histogram of those that match the digits before it.
static void keep_best(candidates *kept, double (*weight)(candidate), double goal) {
  enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };
  uint32_t last = 0;
  for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    double weights[DIGITS] = {0};
    last <<= DIGIT_BITS;
    for (int i = 0; i < kept->count; i++) {
      uint32_t digit = (depth_of(kept->items[i]) >> shift) - last;
      if (digit < DIGITS) weights[digit] += weight(kept->items[i]);
    }
    int digit = 0;
    while (digit < DIGITS - 1 && weights[digit] < goal) goal -= weights[digit++];
    last += digit;
    drop_deeper(kept, shift, last);
  }
}

static void keep_likely(candidates *kept, const sampling *rules) {
  if (rules->top_k > 0 && rules->top_k < kept->count) keep_best(kept, count_one, rules->top_k);
  if (rules->top_p < 1) {
    double total = 0;
    for (int i = 0; i < kept->count; i++) total += likelihood(kept->items[i]);
    keep_best(kept, likelihood, rules->top_p * total);
  }
}

// At least `gumbel_noise(bits)`, without its logarithms.
static float noise_bound(uint32_t bits) {
  return (float)(__builtin_clz(bits | 1) + 2) * 0.7F;
}

static int32_t race(candidates kept, const batch_output *output) {
  float least = logf(output->sampling.min_p);
  candidate best = {0, -INFINITY};
  for (const candidate *item = kept.items; item < kept.items + kept.count; item++) {
    if (item->score < least) continue;
    uint32_t bits = noise_bits(output->sampling.seed, output->position, item->token);
    if (item->score + noise_bound(bits) <= best.score) continue;
    float score = item->score + gumbel_noise(bits);
    if (score > best.score) best = (candidate){item->token, score};
  }
  return best.token;
}

static int32_t draw(const float *logits, int vocabulary, const batch_output *output) {
  const sampling *rules = &output->sampling;
  float highest = highest_of(logits, vocabulary);
  if (highest == -INFINITY) return TOKEN_FAILED;
  if (rules->temperature == 0) return first_equal(logits, vocabulary, highest);

  // Scores are measured from the best, so that no temperature makes one overflow upward.
  candidates kept = {NEW_ARRAY(candidate, vocabulary), vocabulary};
  for (int i = 0; i < vocabulary; i++) {
    float gap = logits[i] == highest ? 0 : logits[i] - highest;
    kept.items[i] = (candidate){i, gap / rules->temperature};
  }
  keep_likely(&kept, rules);
  int32_t token = race(kept, output);
  free(kept.items);
  return token;
}

static int32_t draw_adjusted(const sample_op *op, const float *logits, const batch_output *output) {
  float *adjusted = NEW_ARRAY(float, op->vocabulary);
  for (int i = 0; i < op->vocabulary; i++) adjusted[i] = adjust_logit(op, output, logits[i], i);
  int32_t token = draw(adjusted, op->vocabulary, output);
  free(adjusted);
  return token;
}

// Uses up the logits that it lists.
static void list_likeliest(float *logits, int vocabulary, double log_total, step_output *top,
                           int count) {
  for (int i = 0; i < count; i++) {
    int token = first_equal(logits, vocabulary, highest_of(logits, vocabulary));
    top[i] = (step_output){token, (float)(logits[token] - log_total)};
    logits[token] = -INFINITY;
  }
}

static void sample_row(const void *context, int row) {
  const sample_op *op = context;
  const batch_output *output = &op->outputs[row];
  float *logits = op->sums + (size_t)row * op->vocabulary;
  double log_total = finish_logits(op, logits);
  int32_t token = isnan(log_total)           ? TOKEN_FAILED
                  : output->target != SAMPLE ? output->target
                  : output->adjustments      ? draw_adjusted(op, logits, output)
                                             : draw(logits, op->vocabulary, output);
  if (output->target == SAMPLE) keep_sample(op, output, token);
  step_output *results = op->results + output->result;
  results[0] = (step_output){token, (float)(logits[MAX(token, 0)] - log_total)};
  list_likeliest(logits, op->vocabulary, log_total, results + 1, output->top_count);
}

void cpu_sample(backend *device, const sample_op *op) {
  team_run(cpu_of(device)->team, op->rows, sample_row, op);
}
