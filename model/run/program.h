// A step's whole list of operations: prepare, the target's layers, its samples, commit, and drafts.
#pragma once

#include "model/run/drafter.h"

typedef struct {
  recording shared;
  const model_description *target;
  drafter *drafter;   // may be NULL
  float forced_gain;  // as in `commit_op`
  size_t outputs_at;  // in the list: the first operation after the target's layers
} program;

// What a step's operations depend on. Of the batch, only counts and pointers are read.
typedef struct {
  batch work;
  bool refines;  // it scans the head, and refines the rows that could win
  int draft_count;
} step_shape;

// Replaces the list. The shape must outlive it.
void program_record(program *self, const step_shape *shape);

typedef enum { PART_WHOLE, PART_LAYERS, PART_OUTPUTS } program_part;

// The key of the list's CUDA graph, equal for equal lists, or NO_GRAPH if it is unlikely to recur.
uint64_t program_graph_key(const program *self, const step_shape *shape, program_part part);
