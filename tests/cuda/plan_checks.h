#pragma once

#include "model/backend.h"

typedef struct {
  int launches;
  int fenced;
  int not_waiting;
} plan_counts;

// Plans operations for a simulated card. Fails on a hazard, and on a launch that the card can't
// hold.
MUST_USE status check_plan(backend *simulated, const any_op *list, int count, plan_counts *counts);
