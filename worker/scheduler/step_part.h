// A sequence's part in a step under way, and what the step's outputs make of the sequence.
#pragma once

#include "worker/scheduler/sequence.h"

typedef struct {
  sequence *seq;
  rows_kind kind;
  int token_count;
  int output_count;
  int output_stride;  // each is followed by the likeliest tokens
  int draft_count;    // that follow them all
} step_part;

// Moves the sequence past the rows that the device has committed. Returns how many outputs stand.
int step_part_commit(const step_part *part, const step_output *outputs);

// Gives the sequence those `count` outputs, and returns what its owner is to hear.
sequence_report step_part_report(const step_part *part, const step_output *outputs, int count,
                                 const scheduler_options *options, const runner_capacity *capacity);
