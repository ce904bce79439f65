#include "worker/scheduler/draft_count.h"

// A record decays by KEPT_SHARE at each draft. Its initial rate counts as FIRST_WEIGHT drafts.
static const float KEPT_SHARE = 0.9F, FIRST_WEIGHT = 4;

// A trained drafter is usually right about this often. Lookup is rarely right until text repeats.
static const float TRAINED_RATE = 0.75F;

// What one more row for each stream adds to a step's time, as a share of it, even while the step is
// bound by memory. Most of that is reading more experts, until about FEW_STREAMS streams read them
// all anyway. These fit Gemma 4 26B and gpt-oss-20b on an H200.
static const float LEAST_ROW_COST = 0.08F, EXPERT_ROW_COST = 0.2F, FEW_STREAMS = 12;

// The costs are rough, so drafts must promise this much more than a plain step.
static const float LEAST_SPEEDUP = 1.15F;

// While no draft is worth verifying, a drafter that takes time runs for one token in so many,
// and again after each that it gets right.
enum { TRIAL_PERIOD = 8 };

static bool is_free(const draft_costs *costs) {
  return costs->per_step == 0 && costs->per_draft == 0;
}

draft_record draft_record_start(const draft_costs *costs) {
  return (draft_record){is_free(costs) ? 0 : TRAINED_RATE * FIRST_WEIGHT, .tried = FIRST_WEIGHT};
}

void draft_record_add(draft_record *self, bool was_right) {
  *self =
      (draft_record){KEPT_SHARE * self->right + was_right, KEPT_SHARE * self->tried + 1, was_right};
}

void draft_forecast_add(draft_forecast *self, draft_record stream) {
  self->streams++;
  float rate = stream.right / stream.tried, all_right = 1, accepted = 0;
  for (int count = 1; count < DECODE_ROW_LIMIT; count++) {
    all_right *= rate;
    accepted += all_right;
    self->accepted[count] += accepted;
  }
}

int best_draft_count(const draft_forecast *self, const runner_capacity *capacity) {
  const draft_costs *costs = &capacity->draft_costs;
  int limit = capacity->draft_limit, best = 0;
  if (!self->streams || !limit) return 0;
  if (costs->ignored) return limit;
  float streams = (float)self->streams, best_speedup = LEAST_SPEEDUP;
  float load = streams / (streams + (float)costs->balanced_rows);
  float row_cost = LEAST_ROW_COST + EXPERT_ROW_COST * FEW_STREAMS / (FEW_STREAMS + streams);
  float draft_cost = costs->per_draft + row_cost + (1 - row_cost) * load;
  // Each count needs CUDA graphs of its own, so only the limit and powers of two are tried.
  for (int power = 1; power < 2 * limit; power *= 2) {
    int count = power < limit ? power : limit;
    float gain = 1 + self->accepted[count] / streams;
    float speedup = gain / (1 + costs->per_step + (float)count * draft_cost);
    if (speedup <= best_speedup) continue;
    best = count;
    best_speedup = speedup;
  }
  return best;
}

int drafts_to_make(const runner_capacity *capacity, int worth_verifying, draft_record stream,
                   int generated) {
  if (!capacity->draft_limit || is_free(&capacity->draft_costs)) return capacity->draft_limit;
  return worth_verifying ? worth_verifying : stream.last_was_right || generated % TRIAL_PERIOD == 0;
}
