// One rank's share of a model, as a description of its own.
//
// Each kind of block says how it is cut. The embedding and the head are cut by rows, and vectors
// are on every rank. Counts need not divide. A block that can't give each rank a part, or whose
// encoding has no cut where one is needed, is left whole on all of them. Nothing is read.
#pragma once

#include "model/description.h"

// The whole must outlive its share, and lends it its vectors.
MUST_USE status shard_create(const model_description *whole, int rank, int ranks,
                             model_description **out);

// Accepts NULL.
void shard_destroy(model_description *share);
