// One rank of several, on a GPU of its own, with the collectives left out.
#pragma once

#include "collectives/collectives.h"
#include "model/backend.h"
#include "model/description.h"

// Its collectives only count.
typedef struct {
  collectives peers;
  size_t calls;
  size_t traded_bytes;
} lone_rank;

lone_rank lone_rank_of(int rank, int ranks);

// Has latent attention read the rank's own part wherever other ranks' would have come, so that it
// does as much work as among them, on real numbers. The next call overwrites the result.
const any_op *lone_rank_stand_in(const any_op *ops, int count);

// Lengthens a model with copies of its last layer, which a rank then loads like any other.
void repeat_last_layer(model_description *model, int layer_count);
