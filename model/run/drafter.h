// A drafter: a pass after the target's, which guesses the tokens that follow each new sample. The
// next step runs them as further rows, and keeps those that equal its own samples.
#pragma once

#include "model/run/pass.h"

typedef struct drafter drafter;
struct drafter {
  // NULL, or its weights and states. They are placed, and sized into the pools, with the target's.
  model_description *model;
  int draft_limit;  // below DECODE_ROW_LIMIT

  // Records operations that leave `count` drafts in the cursor of each sequence that the step has
  // sampled. They follow the step's commit.
  void (*record)(drafter *self, const pass *target, int count);

  const char *name;  // such as "lookup"
  draft_costs costs;
  int sequence_limit;  // the most sequences in a step that drafts; 0: no limit
  bool stores;         // It stores its drafts' KV, and so needs pages past a step's rows.

  // NULL, or records a read of the target's residual stream, before each layer and after the last.
  void (*tap)(drafter *self, pass *target, int layers_done);

  // NULL, or makes it fit one rank's share of the target. Otherwise each rank runs all of it.
  status (*shard)(drafter *self, const model_description *share, int rank, int ranks);
  void (*destroy)(drafter *self);
};

static inline draft_sink draft_sink_of(const pass *target) {
  return (draft_sink){target->work, target->shared->slots, target->shared->results};
}
