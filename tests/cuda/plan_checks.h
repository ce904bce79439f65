#pragma once

#include "model/backend.h"

typedef struct {
  int launches;
  int fenced;
  int not_waiting;
} plan_counts;

// A simulated card's `load_kernels`.
void note_loaded_kernels(backend *simulated, const any_op *list, int count);

// Plans operations for a simulated card. Fails on a hazard, on a launch that the card can't hold,
// and on a kernel that is not loaded.
MUST_USE status check_plan(backend *simulated, const any_op *list, int count, plan_counts *counts);
