// What one rank's forward pass trades with the others: partial sums, and the ballots of sampling.
#pragma once

#include "collectives/collectives.h"
#include "model/ballot.h"

typedef struct {
  backend *device;
  collectives *peers;
  vote_op vote;  // with its buffers

  // Host memory in which a long step counts the sums that it has reached, modulo 256. It shows
  // another thread that the step is moving.
  volatile uint8_t *pulse;
  uint8_t queued_pulse;
} exchange;

// Sets up the rest, given the first two fields, for votes on `rows` outputs.
MUST_USE status exchange_allocate(exchange *self, const model_description *model, int rows);

// Replaces `rows` rows of this rank's sums with those of all ranks.
void exchange_sums(exchange *self, float *sums, int rows, int width);

// Queues a sample operation whose `sums` are those of this rank's tokens. `filters` is a batch's.
void exchange_sample(exchange *self, const sample_op *op, int filters);
