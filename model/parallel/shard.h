// One rank's share of a model, as a description of its own.
//
// Each kind of block says how it is cut. The embedding and the head are cut by rows, and vectors
// are on every rank. Sizes need not be multiples of the rank count. A block is replicated on all
// ranks if it can't give each a part, or if its encoding can't be cut where needed. No weights are
// read.
#pragma once

#include "model/description.h"

// The whole must outlive its share, and lends it its vectors.
MUST_USE status shard_create(const model_description *whole, int rank, int ranks,
                             model_description **out);

// Accepts NULL.
void shard_destroy(model_description *share);
