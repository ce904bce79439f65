// What one rank's forward pass trades with the others: partial sums, and the candidates of
// sampling.
#pragma once

#include "collectives/collectives.h"
#include "model/sampling/sharded.h"

typedef struct {
  backend *device;
  collectives *peers;
  sharded_sample_op sharded;  // with its buffers

  // Host memory in which a long step counts the sums that it has reached, modulo 256. It shows
  // another thread that the step is moving.
  volatile uint8_t *pulse;
  uint8_t queued_pulse;
} rank_comm;

// Sets up the rest, given the first two fields, for samples on `rows` outputs.
MUST_USE status rank_comm_allocate(rank_comm *self, const model_description *model, int rows);

// Replaces `rows` rows of this rank's sums with those of all ranks.
void rank_comm_all_reduce(rank_comm *self, float *sums, int rows, int width);

// Queues a sample operation whose `sums` are those of this rank's tokens. `filters` is a batch's.
void rank_comm_sample(rank_comm *self, const sample_op *op, int filters);
