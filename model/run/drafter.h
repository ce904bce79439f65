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
};
