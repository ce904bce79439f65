// One rank of several, on a GPU of its own, with the collectives left out.
#pragma once

#include "collectives/collectives.h"
#include "model/backend.h"
#include "model/description.h"

// Its collectives move no data. They only count their calls and bytes.
typedef struct {
  collectives peers;
  size_t calls;
  size_t traded_bytes;
} lone_rank;

lone_rank lone_rank_of(int rank, int ranks);

// Returns a copy of `ops` in which latent attention reads the rank's own data in place of what the
// other ranks would have sent. So it does as much work as among real ranks, and on valid numbers.
// The next call overwrites the copy.
const any_op *lone_rank_stand_in(const any_op *ops, int count);

// Lengthens a model with copies of its last layer, which a rank then loads like any other.
void repeat_last_layer(model_description *model, int layer_count);
