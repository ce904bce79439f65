// Sampling as model/sampling.h defines it, in a few passes over a row and without sorting.
#include <string.h>

#include "base/numbers.h"
#include "cpu/operations.h"
#include "model/refine.h"

enum { CHUNK_TOKENS = 256 };

typedef struct {
  const sample_op *op;
  const kernels *kernels;
} sampler;

// A value for each token, and the highest of each chunk, which spare a search the other chunks.
typedef struct {
  float *values;
  int count;
  float *peaks;
  int chunk_count;
} peaked_row;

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

static int chunk_size(peaked_row row, int chunk) {
  return MIN(CHUNK_TOKENS, row.count - chunk * CHUNK_TOKENS);
}

static void find_peak(peaked_row row, int chunk) {
  row.peaks[chunk] = highest_of(row.values + chunk * CHUNK_TOKENS, chunk_size(row, chunk));
}

// The caller frees the peaks.
static peaked_row with_peaks(float *values, int count) {
  int chunk_count = DIVIDE_UP(count, CHUNK_TOKENS);
  peaked_row row = {values, count, NEW_ARRAY(float, chunk_count), chunk_count};
  for (int chunk = 0; chunk < chunk_count; chunk++) find_peak(row, chunk);
  return row;
}

static int best_token(peaked_row row) {
  float highest = highest_of(row.peaks, row.chunk_count);
  int chunk = first_equal(row.peaks, row.chunk_count, highest), first = chunk * CHUNK_TOKENS;
  return first + first_equal(row.values + first, chunk_size(row, chunk), highest);
}

static candidates gather(const float *scores, int count, float least) {
  candidates kept = {NEW_ARRAY(candidate, count), 0};
  for (int i = 0; i < count; i++) {
    kept.items[kept.count] = (candidate){i, scores[i]};
    kept.count += scores[i] >= least;
  }
  return kept;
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

// A score that at least k tokens reach: the kth highest peak.
static float top_k_floor(float *scores, int count, int k) {
  peaked_row row = with_peaks(scores, count);
  candidates peaks = gather(row.peaks, row.chunk_count, -INFINITY);
  keep_best(&peaks, count_one, k);
  float least = peaks.count < k ? -INFINITY : 0;
  for (int i = 0; i < peaks.count; i++) least = fminf(least, peaks.items[i].score);
  free(peaks.items);
  free(row.peaks);
  return least;
}

static candidates keep_top_k(float *scores, int count, const sampling *rules) {
  candidates kept = gather(scores, count, top_k_floor(scores, count, rules->top_k));
  keep_best(&kept, count_one, rules->top_k);
  if (rules->top_p == 1) return kept;
  double total = 0;
  for (int i = 0; i < kept.count; i++) total += likelihood(kept.items[i]);
  keep_best(&kept, likelihood, rules->top_p * total);
  return kept;
}

// Tokens under the floor hold less, all together, than half of what top-p leaves out.
static candidates keep_top_p(const sampler *job, const float *scores, float top_p) {
  int count = job->op->vocabulary;
  double total = job->kernels->sum_exponentials(scores, count, 0);
  candidates kept = gather(scores, count, (float)log((1 - top_p) * total / 2 / count));
  keep_best(&kept, likelihood, top_p * total);
  return kept;
}

static candidates keep_likely(const sampler *job, float *scores, const sampling *rules) {
  int count = job->op->vocabulary;
  if (uses_top_k(rules, count)) return keep_top_k(scores, count, rules);
  if (rules->top_p < 1) return keep_top_p(job, scores, rules->top_p);
  return gather(scores, count, logf(rules->min_p));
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

static int32_t draw(const sampler *job, peaked_row logits, const batch_output *output) {
  int best = best_token(logits);
  float highest = logits.values[best], temperature = output->sampling.temperature;
  if (highest == -INFINITY) return TOKEN_FAILED;
  if (temperature == 0) return best;

  // Scores are measured from the best, so that no temperature makes one overflow upward.
  float *scores = NEW_ARRAY(float, logits.count);
#pragma omp simd
  for (int i = 0; i < logits.count; i++) {
    float gap = logits.values[i] - highest;
    scores[i] = (logits.values[i] == highest ? 0 : gap) / temperature;
  }
  candidates kept = keep_likely(job, scores, &output->sampling);
  int32_t token = race(kept, output);
  free(kept.items);
  free(scores);
  return token;
}

static int32_t draw_adjusted(const sampler *job, peaked_row logits, const batch_output *output) {
  float *values = NEW_ARRAY(float, logits.count);
  for (int i = 0; i < logits.count; i++) {
    values[i] = adjust_logit(job->op, output, logits.values[i], i);
  }
  peaked_row adjusted = with_peaks(values, logits.count);
  int32_t token = draw(job, adjusted, output);
  free(adjusted.peaks);
  free(values);
  return token;
}

// The log of the softmax's divisor.
static double log_total_of(const sampler *job, peaked_row logits) {
  float highest = highest_of(logits.peaks, logits.chunk_count);
  return highest + log(job->kernels->sum_exponentials(logits.values, logits.count, highest));
}

// Uses up the logits that it lists.
static void list_likeliest(peaked_row logits, double log_total, step_output *top, int count) {
  for (int i = 0; i < count; i++) {
    int token = best_token(logits);
    top[i] = (step_output){token, (float)(logits.values[token] - log_total)};
    logits.values[token] = -INFINITY;
    find_peak(logits, token / CHUNK_TOKENS);
  }
}

static void sample_row(const void *context, int row) {
  const sampler *job = context;
  const sample_op *op = job->op;
  const batch_output *output = &op->outputs[row];
  float *sums = op->sums + (size_t)row * op->vocabulary;
  bool finite = job->kernels->finish_logits(sums, op->vocabulary, op->logit_scale, op->logit_cap);
  peaked_row logits = with_peaks(sums, op->vocabulary);
  double log_total = finite ? log_total_of(job, logits) : NAN;
  int32_t token = !finite                    ? TOKEN_FAILED
                  : output->target != SAMPLE ? output->target
                  : output->adjustments      ? draw_adjusted(job, logits, output)
                                             : draw(job, logits, output);
  if (output->target == SAMPLE) keep_sample(op, output, token);
  step_output *results = op->results + output->result;
  results[0] = (step_output){token, (float)(logits.values[MAX(token, 0)] - log_total)};
  list_likeliest(logits, log_total, results + 1, output->top_count);
  free(logits.peaks);
}

void cpu_sample(backend *device, const sample_op *op) {
  cpu_backend *self = cpu_of(device);
  team_run(self->team, op->rows, sample_row, &(sampler){op, self->kernels});
}
