// A sequence's part in a step under way, and what the step's outputs make of the sequence.
#pragma once

#include "worker/scheduler/sequence.h"

typedef struct {
  sequence *seq;
  rows_kind kind;
  int token_count;
  int output_count;
  int output_stride;  // 1 + top_count: each output is followed by the likeliest tokens
  int draft_count;    // new drafts, which follow all the outputs
} step_part;

// Moves the sequence past the rows that the device has committed. Returns how many outputs are
// valid, which leaves out those of rejected drafts.
int step_part_commit(const step_part *part, const step_output *outputs);

// Applies those `count` outputs to the sequence, and returns the report for its owner.
sequence_report step_part_report(const step_part *part, const step_output *outputs, int count,
                                 const scheduler_options *options, const runner_capacity *capacity);
