// The forward pass: one walk over a model's layers, as operations on a backend.
#pragma once

#include "model/parallel/rank_comm.h"

// All that a pass reads and writes, in the backend's memory.
typedef struct {
  backend *device;
  const model_description *model;
  const runner_capacity *capacity;
  rank_comm *others;  // NULL unless `model` is one rank's share
  int sample_rows;    // the head runs on this many outputs at a time

  // Kept from step to step.
  operand **caches;  // for each layer
  slot_tables slots;

  // A row for each token.
  float *hidden;
  operand *block_input;
  operand *expert_input;
  operand *router_input;
  float *qkv;
  operand *attended;
  operand *dense_gated;
  float *block_sums;  // among ranks two rows: all the dense block's, then all the experts'
  float *scores;

  // A row for each of a token's experts.
  int32_t *experts;
  float *expert_weights;
  operand *expert_gated;
  float *expert_sums;

  // A row for each output.
  float *logits;
  step_output *results;
} forward_pass;

// Allocates everything but `caches`, given the first four fields.
MUST_USE status forward_allocate(forward_pass *pass);

// Queues the embedding and the layers for a batch.
void forward_layers(const forward_pass *pass, const batch *work);

// Queues the head and the samples, which turn that into `results`. One that `refines` scans the
// head, and has one more result, whose token is the number of rows refined.
void forward_outputs(const forward_pass *pass, const batch *work, bool refines);
