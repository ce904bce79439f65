#include "worker/scheduler/pace.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"

// The initial prices suit a large model on a fast GPU. One that starts too high costs a few short
// steps, and one that starts too low costs a late token.
static const double FIRST_PRICES[WORK_KINDS] = {
    [WORK_STEP] = 2e-3,       [WORK_STREAMS] = 5e-5,       [WORK_STREAM_KEYS] = 1e-8,
    [WORK_ANY_PROMPT] = 4e-3, [WORK_PROMPT_TOKENS] = 4e-5, [WORK_PROMPT_KEYS] = 5e-9,
    [WORK_PATCHES] = 1e-7,    [WORK_PATCH_KEYS] = 2e-11,
};

// Variances of logarithms: of an initial price, and of a step's measured time.
static const double FIRST_VARIANCE = 1, NOISE = 0.01;

// The share of what is known that each step forgets, since prices vary with the size of a step.
static const double FORGOTTEN = 0.001;

// How far one measurement may move the logarithm of the forecast. A host that was held up measures
// a long step and then a very short one, which must not be believed.
static const double MOST_RISE = 0.7, MOST_FALL = 0.1;

// Prompts get at least this much time for each second that the streams take.
static const double LEAST_PROMPT_SHARE = 0.5;

// Without streams, a prompt that needs several steps anyway is cut into steps of this long, which
// is what a new request may have to wait. Each step reads all the experts, which takes about 4 ms
// on an H100, so shorter steps would cost throughput. For the same reason no such step is cut below
// LONG_STEP_LEAST_TOKENS.
static const double LONG_STEP_SECONDS = 0.09;
enum { LONG_STEP_LEAST_TOKENS = 512 };

// Beyond the step that is running, other tenants may stretch a short chat's wait to this many times
// what it takes on an idle worker. The aim is 3, and the prices are rough.
static const double SHORT_CHAT_SLOWDOWN = 2.8;
enum { SHORT_CHAT_TOKENS = 64 };

// Streams that take this many times as long as a short chat would use up that allowance, once the
// chat's own tokens and the host's work are added.
static const double DWARFING_RATIO = 1.5;

static double keys_seen(double position, double token_count) {
  return token_count * (position + token_count / 2);
}

void step_work_add(step_work *self, rows_kind kind, int position, int token_count) {
  bool is_prompt = kind == ROWS_PREFILL;
  self->amounts[WORK_STEP] = 1;
  if (is_prompt) self->amounts[WORK_ANY_PROMPT] = 1;
  self->amounts[is_prompt ? WORK_PROMPT_TOKENS : WORK_STREAMS] += token_count;
  self->amounts[is_prompt ? WORK_PROMPT_KEYS : WORK_STREAM_KEYS] +=
      keys_seen(position, token_count);
}

void step_work_add_patches(step_work *self, double count, int image_patches) {
  self->amounts[WORK_STEP] = 1;
  self->amounts[WORK_PATCHES] += count;
  self->amounts[WORK_PATCH_KEYS] += count * image_patches;
}

void pace_init(pace *self, double gap_seconds, int step_tokens) {
  *self = (pace){.gap_seconds = gap_seconds, .step_tokens = step_tokens};
  memcpy(self->prices, FIRST_PRICES, sizeof self->prices);
  for (int i = 0; i < WORK_KINDS; i++) self->covariance[i][i] = FIRST_VARIANCE;
}

static double dot(const double *a, const double *b) {
  double sum = 0;
  for (int i = 0; i < WORK_KINDS; i++) sum += a[i] * b[i];
  return sum;
}

// A Kalman filter on the prices' logarithms, which keeps them positive and free of units. An error
// is blamed on the prices that have a large share in the step and are least well known.
void pace_learn(pace *self, const step_work *work, double seconds) {
  self->prompt_tokens += work->amounts[WORK_PROMPT_TOKENS];
  double forecast = dot(self->prices, work->amounts);
  double shares[WORK_KINDS], blame[WORK_KINDS];
  for (int i = 0; i < WORK_KINDS; i++) shares[i] = self->prices[i] * work->amounts[i] / forecast;
  for (int i = 0; i < WORK_KINDS; i++) blame[i] = dot(self->covariance[i], shares);
  double forecast_variance = dot(shares, blame), spread = forecast_variance + NOISE;
  double move = log(seconds / forecast) * forecast_variance / spread;
  move = fmin(fmax(move, -MOST_FALL), MOST_RISE);
  for (int i = 0; i < WORK_KINDS; i++) {
    self->prices[i] *= exp(move * blame[i] / forecast_variance);
    for (int j = 0; j < WORK_KINDS; j++) {
      double left = self->covariance[i][j] - blame[i] * blame[j] / spread;
      self->covariance[i][j] = (1 - FORGOTTEN) * left + (i == j) * FORGOTTEN * FIRST_VARIANCE;
    }
  }
}

double pace_prefill_rate(const pace *self) {
  enum { USUAL_TOKENS = 2048, LEAST_SEEN_TOKENS = 16 * USUAL_TOKENS };
  if (self->prompt_tokens < LEAST_SEEN_TOKENS) return 0;
  int count = MIN(USUAL_TOKENS, self->step_tokens);
  step_work usual = {0};
  step_work_add(&usual, ROWS_PREFILL, (USUAL_TOKENS - count) / 2, count);
  return count / dot(self->prices, usual.amounts);
}

bool pace_runs_alone(const pace *self, const step_work *work) {
  return self->gap_seconds && !work->amounts[WORK_STREAMS] &&
         dot(self->prices, work->amounts) > LONG_STEP_SECONDS / 2;
}

static double short_chat_seconds(const pace *self) {
  step_work chat = {0};
  step_work_add(&chat, ROWS_PREFILL, 0, SHORT_CHAT_TOKENS);
  return dot(self->prices, chat.amounts);
}

bool pace_delays_short_chat(const pace *self, const step_work *work, int step_count) {
  double wait_seconds = step_count * dot(self->prices, work->amounts) +
                        self->prices[WORK_PROMPT_TOKENS] * SHORT_CHAT_TOKENS;
  return self->gap_seconds && wait_seconds > SHORT_CHAT_SLOWDOWN * short_chat_seconds(self);
}

bool pace_dwarfs_short_chat(const pace *self, const step_work *streams) {
  return self->gap_seconds &&
         dot(self->prices, streams->amounts) > DWARFING_RATIO * short_chat_seconds(self);
}

prompt_budget pace_budget(const pace *self, const step_work *streams) {
  int tokens = self->step_tokens - (int)streams->amounts[WORK_STREAMS];
  prompt_budget budget = {tokens, INFINITY, .owed_tokens = PAGE_TOKENS};
  if (!streams->amounts[WORK_STREAMS] || !self->gap_seconds) return budget;
  double taken = dot(self->prices, streams->amounts);
  budget.least_seconds = LEAST_PROMPT_SHARE * taken;
  budget.seconds =
      MAX(self->gap_seconds - taken - self->prices[WORK_ANY_PROMPT], budget.least_seconds);
  return budget;
}

void pace_match_spent(const pace *self, prompt_budget *budget) {
  if (!self->gap_seconds) return;
  budget->seconds = MIN(budget->seconds, MAX(budget->spent_seconds, budget->least_seconds));
}

static double chunk_seconds(const pace *self, int position, int token_count) {
  return self->prices[WORK_PROMPT_TOKENS] * token_count +
         self->prices[WORK_PROMPT_KEYS] * keys_seen(position, token_count);
}

// Cuts `count` down to whole pages that fit the time, but not below `least`.
static int fit_chunk(const pace *self, int position, int count, double seconds, int least) {
  while (count > least && chunk_seconds(self, position, count) > seconds) {
    count = (count - 1) / PAGE_TOKENS * PAGE_TOKENS;
  }
  return count;
}

// A long prompt doesn't join other prompts, whose first tokens it would hold up.
static int fit_long_prompt(const pace *self, const prompt_budget *budget, int position, int count) {
  if (budget->spent_seconds > 0) return 0;
  double seconds = MAX(LONG_STEP_SECONDS, self->gap_seconds) - self->prices[WORK_STEP] -
                   self->prices[WORK_ANY_PROMPT];
  return fit_chunk(self, position, count, seconds, LONG_STEP_LEAST_TOKENS);
}

int pace_spend(const pace *self, prompt_budget *budget, int position, int wanted) {
  int count = fit_chunk(self, position, MIN(wanted, budget->tokens), budget->seconds, PAGE_TOKENS);
  bool is_long =
      position + wanted > self->step_tokens &&
      (wanted > self->step_tokens || chunk_seconds(self, position, wanted) > LONG_STEP_SECONDS);
  if (is_long && self->gap_seconds && isinf(budget->seconds)) {
    count = fit_long_prompt(self, budget, position, count);
  }
  pace_pay(self, budget, position, count);
  if (count < wanted) budget->tokens = 0;
  return count;
}

void pace_pay(const pace *self, prompt_budget *budget, int position, int count) {
  double seconds = chunk_seconds(self, position, count);
  budget->spent_seconds += seconds + (budget->spent_seconds ? 0 : self->prices[WORK_ANY_PROMPT]);
  budget->seconds -= seconds;
  budget->owed_tokens = MAX(budget->owed_tokens - count, 0);
  budget->tokens = MAX(budget->tokens - count, 0);
  if (budget->seconds <= 0) budget->tokens = MIN(budget->tokens, budget->owed_tokens);
}

int pace_spend_on_pieces(const pace *self, prompt_budget *budget, const step_work *reserved,
                         int piece_patches, int image_patches, int wanted) {
  double left = budget->seconds;
  if (isinf(left) && self->gap_seconds) {
    left = MAX(LONG_STEP_SECONDS, self->gap_seconds) - budget->spent_seconds;
  }
  double reserved_seconds = dot(self->prices, reserved->amounts);
  double each =
      piece_patches * (self->prices[WORK_PATCHES] + self->prices[WORK_PATCH_KEYS] * image_patches);
  bool is_first = !budget->spent_seconds && !reserved_seconds;
  int count = (int)fmin(fmax((left - reserved_seconds) / each, is_first), wanted);
  budget->spent_seconds += count * each;
  budget->seconds -= count * each;
  return count;
}
