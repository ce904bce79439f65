// How many drafts a step should verify. Pure arithmetic on the drafts that were right so far and on
// the number of streams. It never reads a clock, so a lone call always runs the same steps.
#pragma once

#include "model/state/kv_plan.h"

// A sequence's acceptance rate, as two sums that decay. Drafts count whether or not a step verified
// them.
typedef struct {
  float right;
  float tried;
  bool last_was_right;
} draft_record;

draft_record draft_record_start(const draft_costs *costs);

// Counts a draft. Those after a step's first wrong one must be left out.
void draft_record_add(draft_record *self, bool was_right);

// What some streams may gain from drafts. Zeroed, it has no stream.
typedef struct {
  int streams;
  float accepted[DECODE_ROW_LIMIT];  // for each number of drafts, how many all streams would accept
} draft_forecast;

void draft_forecast_add(draft_forecast *self, draft_record stream);

// The number of drafts for each stream that gives the most tokens a second.
int best_draft_count(const draft_forecast *self, const runner_capacity *capacity);

// How many the drafter should make, for a stream that has generated `generated` tokens. That can be
// more than are worth verifying, so that the stream's record shows when they are worth it again.
int drafts_to_make(const runner_capacity *capacity, int worth_verifying, draft_record stream,
                   int generated);
