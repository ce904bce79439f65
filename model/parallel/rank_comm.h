// What one rank's pass trades with the others: partial sums, and the candidates of sampling.
#pragma once

#include "collectives/collectives.h"
#include "model/run/pass.h"

typedef struct rank_comm {
  collectives *peers;

  // Host memory in which a long step counts the all-reduces that it has reached, modulo 256. It
  // shows another thread that the step is moving.
  volatile uint8_t *pulse;
  uint8_t queued_pulse;
} rank_comm;

// Replaces each value with its sum over all ranks.
void rank_comm_add_up(pass *p, float *values, size_t count);

// As in collectives.h. `size_bytes` is that of one rank's part.
void rank_comm_all_gather(pass *p, void *all, size_t size_bytes);
void rank_comm_all_to_all(pass *p, const void *from, void *to, size_t size_bytes);

// Replaces `rows` rows of this rank's sums, as wide as the residual stream, with all ranks'. In a
// long step they travel as operands.
void rank_comm_all_reduce(pass *p, float *sums, int rows);

// NULL, or memory that takes the place of ARENA_SUMS in this pass, as ranks add it up faster.
char *rank_comm_window(const pass *p);

// Records a sample operation whose `sums` are those of this rank's tokens. `filters` is a batch's.
void rank_comm_sample(pass *p, const sample_op *op, int filters);
