#include "tests/backend/sampling_oracle.h"

#include <math.h>

#include "base/memory.h"
#include "model/sampling/formulas.h"
#include "tests/support/check.h"

static int by_falling_share(const void *a, const void *b) {
  double left = ((const token_chance *)a)->share, right = ((const token_chance *)b)->share;
  return (left < right) - (left > right);
}

static double penalized(double logit, uint32_t seen, const sampling *rules) {
  if (seen) logit *= logit > 0 ? 1.0 / rules->repetition_penalty : rules->repetition_penalty;
  uint32_t times = seen >> 1;
  return times ? logit - rules->presence_penalty - (double)times * rules->frequency_penalty : logit;
}

// Drops what is less likely than `least`, and scales the rest to sum to 1.
static void keep_from(double least, token_chance *chances, int vocabulary) {
  double total = 0;
  for (int i = 0; i < vocabulary; i++) {
    if (chances[i].share < least) chances[i].share = 0;
    total += chances[i].share;
  }
  for (int i = 0; i < vocabulary; i++) chances[i].share /= total;
}

token_chance *exact_chances(const float *logits, const uint32_t *token_counts, int vocabulary,
                            const sampling *rules) {
  token_chance *chances = NEW_ARRAY(token_chance, vocabulary);
  for (int i = 0; i < vocabulary; i++) {
    chances[i] =
        (token_chance){i, exp(penalized(logits[i], token_counts[i], rules) / rules->temperature)};
  }
  qsort(chances, vocabulary, sizeof *chances, by_falling_share);
  keep_from(rules->top_k ? chances[rules->top_k - 1].share : 0, chances, vocabulary);
  int last = 0;
  double held = chances[0].share;
  while (held < rules->top_p && last < vocabulary - 1) held += chances[++last].share;
  keep_from(fmax(chances[last].share, rules->min_p * chances[0].share), chances, vocabulary);
  return chances;
}

int exact_draw(const token_chance *chances, int vocabulary, uint64_t seed, int position) {
  int best = -1;
  double highest = -INFINITY;
  for (const token_chance *each = chances; each < chances + vocabulary && each->share > 0; each++) {
    double tail = (noise_bits(seed, position, each->token) + 0.5) * 0x1p-32;
    double noisy = log(each->share) - log(-log1p(-tail));
    if (noisy > highest) highest = noisy, best = each->token;
  }
  return best;
}

double exact_logprob(const double *logits, int vocabulary, int token) {
  double total = 0;
  for (int i = 0; i < vocabulary; i++) total += exp(logits[i] - logits[token]);
  return -log(total);
}

// Pearson's chi-square test, on at most BINS bins. A correct sampler fails it once in 10,000.
void assert_drawn_from(const token_chance *chances, const int *counts, int vocabulary, int draws) {
  enum { BINS = 12, LIMIT = 37 };
  double expected[BINS] = {0}, seen[BINS] = {0}, before = 0, statistic = 0;
  for (const token_chance *item = chances; item < chances + vocabulary; item++) {
    if (item->share < 1e-15 && counts[item->token]) {
      fail_msg("token %d was drawn, with a chance of %g", item->token, item->share);
    }
    int bin = (int)fmin(before * BINS, BINS - 1);
    expected[bin] += item->share * draws;
    seen[bin] += counts[item->token];
    before += item->share;
  }
  for (int bin = 0; bin < BINS; bin++) {
    if (expected[bin] > 0) statistic += pow(seen[bin] - expected[bin], 2) / expected[bin];
  }
  if (statistic > LIMIT) fail_msg("chi-square is %g at a vocabulary of %d", statistic, vocabulary);
}
