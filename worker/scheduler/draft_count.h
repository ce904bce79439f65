// How many drafts a step should verify. Pure arithmetic on the drafts that were right so far and on
// the number of streams. It never reads a clock, so a lone call always runs the same steps.
#pragma once

#include "model/state/kv_plan.h"

// How often a sequence's recent drafts were right, verified or not.
typedef struct {
  float right;
  float tried;
  bool last_was_right;
} draft_record;

draft_record draft_record_start(const draft_costs *costs);

// Notes a draft that follows only right ones.
void draft_record_add(draft_record *self, bool was_right);

// What some streams may gain from drafts. Zeroed, it has no stream.
typedef struct {
  int streams;
  float accepted[DECODE_ROW_LIMIT];  // for each number of drafts, how many all streams would accept
} draft_forecast;

void draft_forecast_add(draft_forecast *self, draft_record stream);

// The number that gives the most tokens in a given time.
int best_draft_count(const draft_forecast *self, const runner_capacity *capacity);

// How many the drafter should make, for a stream that has generated `generated` tokens. That can be
// more than are worth verifying, which shows when they become so.
int drafts_to_make(const runner_capacity *capacity, int worth_verifying, draft_record stream,
                   int generated);
