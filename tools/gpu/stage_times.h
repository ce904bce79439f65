// Times each stage of a list of operations, as it runs among the others in a CUDA graph.
#pragma once

#include "model/backend.h"

typedef struct {
  const any_op *op;         // the first of those that the stage fuses
  const any_op *others[4];  // the rest, or NULL
  int kernels;
  double seconds;  // from the end of the stage before it to its own, so that they add up
} stage_time;

// Runs the list a few times. `times` has room for `count`; returns the number of stages.
int time_stages(backend *gpu, const any_op *ops, int count, stage_time *times);
