// Sampling as model/sampling/sampling.h defines it, in a few passes over a row and without sorting.
#include <float.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/operations.h"
#include "model/sampling/formulas.h"

enum { CHUNK_TOKENS = 256 };

typedef struct {
  const sample_op *op;
  const kernels *kernels;
} sampler;

// A value for each token, and the highest of each chunk, by which a search skips most chunks.
typedef struct {
  float *values;
  int count;
  float *peaks;
  int chunk_count;
} peaked_row;

typedef struct {
  int32_t token;
  float score;  // (logit - the best logit) / temperature, so at most 0
} scored_token;

typedef ARRAY(scored_token) scored_tokens;  // in the order of their tokens

typedef struct {
  peaked_row logits;
  float highest;
  float temperature;
} scored_row;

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

static float score_of(const scored_row *row, float logit) {
  return relative_score(logit, row->highest, row->temperature);
}

// Returns the chunk's size.
static int score_chunk(scored_row row, int chunk, float *scores) {
  const float *logits = row.logits.values + chunk * CHUNK_TOKENS;
  int count = chunk_size(row.logits, chunk);
#pragma omp simd
  for (int i = 0; i < count; i++) scores[i] = score_of(&row, logits[i]);
  return count;
}

// The tokens whose scores reach `least`, but for those that a mask has dropped.
static scored_tokens gather(scored_row row, float least) {
  least = fmaxf(least, -FLT_MAX);
  scored_tokens kept = {0};
  for (int chunk = 0; chunk < row.logits.chunk_count; chunk++) {
    if (score_of(&row, row.logits.peaks[chunk]) < least) continue;
    float scores[CHUNK_TOKENS];
    int count = score_chunk(row, chunk, scores);
    ARRAY_RESERVE(&kept, count);
    for (int i = 0; i < count; i++) {
      kept.items[kept.count] = (scored_token){chunk * CHUNK_TOKENS + i, scores[i]};
      kept.count += scores[i] >= least;
    }
  }
  return kept;
}

// A sort key that grows as the score falls: the bits of its magnitude.
static uint32_t depth_of(scored_token item) {
  uint32_t bits;
  memcpy(&bits, &item.score, sizeof bits);
  return bits & INT32_MAX;
}

static double count_one(scored_token item) {
  (void)item;
  return 1;
}

static double likelihood(scored_token item) {
  return expf(item.score);
}

static void drop_deeper(scored_tokens *kept, int shift, uint32_t last) {
  size_t count = 0;
  for (size_t i = 0; i < kept->count; i++) {
    scored_token item = kept->items[i];
    kept->items[count] = item;
    count += depth_of(item) >> shift <= last;
  }
  kept->count = count;
}

// Keeps the fewest best candidates whose weights reach `goal`, and their equals. The depth of the
// last is found digit by digit, each from a histogram of those that match the digits before it.
static void keep_best(scored_tokens *kept, double (*weight)(scored_token), double goal) {
  enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };
  uint32_t last = 0;
  for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    double weights[DIGITS] = {0};
    last <<= DIGIT_BITS;
    for (size_t i = 0; i < kept->count; i++) {
      uint32_t digit = (depth_of(kept->items[i]) >> shift) - last;
      if (digit < DIGITS) weights[digit] += weight(kept->items[i]);
    }
    int digit = 0;
    while (digit < DIGITS - 1 && weights[digit] < goal) goal -= weights[digit++];
    last += digit;
    drop_deeper(kept, shift, last);
  }
}

// A score that at least k tokens reach: that of the kth highest peak.
static float top_k_floor(scored_row row, int k) {
  if (k > row.logits.chunk_count) return -INFINITY;
  scored_tokens peaks = {0};
  for (int chunk = 0; chunk < row.logits.chunk_count; chunk++) {
    ARRAY_PUSH(&peaks, (scored_token){chunk, score_of(&row, row.logits.peaks[chunk])});
  }
  keep_best(&peaks, count_one, k);
  float least = 0;
  for (size_t i = 0; i < peaks.count; i++) least = fminf(least, peaks.items[i].score);
  free(peaks.items);
  return least;
}

static scored_tokens keep_top_k(scored_row row, const sampling *rules) {
  scored_tokens kept = gather(row, top_k_floor(row, rules->top_k));
  keep_best(&kept, count_one, rules->top_k);
  if (rules->top_p == 1) return kept;
  double total = 0;
  for (size_t i = 0; i < kept.count; i++) total += likelihood(kept.items[i]);
  keep_best(&kept, likelihood, rules->top_p * total);
  return kept;
}

// Tokens under the floor hold less, all together, than half of what top-p leaves out.
static scored_tokens keep_top_p(const sampler *job, scored_row row, float top_p) {
  double total = 0;
  for (int chunk = 0; chunk < row.logits.chunk_count; chunk++) {
    float scores[CHUNK_TOKENS];
    total += job->kernels->sum_exponentials(scores, score_chunk(row, chunk, scores), 0);
  }
  scored_tokens kept = gather(row, (float)log((1 - top_p) * total / 2 / row.logits.count));
  keep_best(&kept, likelihood, top_p * total);
  return kept;
}

static scored_tokens keep_likely(const sampler *job, scored_row row, const sampling *rules) {
  if (uses_top_k(rules, row.logits.count)) return keep_top_k(row, rules);
  if (rules->top_p < 1) return keep_top_p(job, row, rules->top_p);
  return gather(row, score_of(&row, min_p_floor(rules, row.highest)));
}

// An upper bound on `gumbel_noise(bits)` that takes no logarithm.
static float noise_bound(uint32_t bits) {
  return (float)(__builtin_clz(bits | 1) + 2) * 0.7F;
}

static int32_t race(scored_tokens kept, const float *logits, float highest,
                    const batch_output *output) {
  const sampling *rules = &output->sampling;
  float least = min_p_floor(rules, highest), best_score = -INFINITY;
  int32_t best = 0;
  for (const scored_token *item = kept.items; item < kept.items + kept.count; item++) {
    float logit = logits[item->token];
    if (logit < least) continue;
    uint32_t bits = noise_bits(rules->seed, output->position, item->token);
    if (noisy_logit(logit, rules->temperature, noise_bound(bits)) <= best_score) continue;
    float score = draw_score(output, logit, item->token);
    if (score > best_score) best_score = score, best = item->token;
  }
  return best;
}

static int32_t draw(const sampler *job, peaked_row logits, const batch_output *output) {
  int best = best_token(logits);
  float highest = logits.values[best], temperature = output->sampling.temperature;
  if (highest == -INFINITY) return TOKEN_FAILED;
  if (temperature == 0) return best;
  scored_tokens kept =
      keep_likely(job, (scored_row){logits, highest, temperature}, &output->sampling);
  int32_t token = race(kept, logits.values, highest, output);
  free(kept.items);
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

// It overwrites the logits that it lists with -INFINITY.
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
  step_output *results = op->results + output->result;
  results[0] = (step_output){token, (float)(logits.values[MAX(token, 0)] - log_total)};
  list_likeliest(logits, log_total, results + 1, output->top_count);
  free(logits.peaks);
}

void cpu_sample(backend *device, const sample_op *op) {
  cpu_backend *self = cpu_of(device);
  team_run(self->team, op->rows, sample_row, &(sampler){op, self->kernels});
}
