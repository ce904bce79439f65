// Records the collectives of one rank's pass: for partial sums, and for sampling.
#pragma once

#include "collectives/collectives.h"
#include "model/run/pass.h"

typedef struct rank_comm {
  collectives *peers;

  // A heartbeat in host memory: a long step counts the all-reduces that it has reached, modulo 256,
  // so that another thread can see that it is not stuck.
  volatile uint8_t *pulse;
  uint8_t queued_pulse;
} rank_comm;

// Replaces each value with its sum over all ranks.
void rank_comm_add_up(pass *p, float *values, size_t count);

// As in collectives.h. `size_bytes` is that of one rank's part.
void rank_comm_all_gather(pass *p, void *all, size_t size_bytes);
void rank_comm_all_to_all(pass *p, const void *from, void *to, size_t size_bytes);

// All-reduces `rows` rows of sums that are as wide as the residual stream. In a long step they are
// sent as operands.
void rank_comm_all_reduce(pass *p, float *sums, int rows);

// NULL, or a buffer of the collectives' own, in which an all-reduce is faster. It then takes the
// place of ARENA_SUMS in this pass.
char *rank_comm_window(const pass *p);

// Records a sample operation whose `sums` are those of this rank's tokens. `filters` is a batch's.
void rank_comm_sample(pass *p, const sample_op *op, int filters);
