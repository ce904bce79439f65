// One rank's share of a model, as a description of its own.
//
//     experts                whole ones
//     attention              by heads; a KV head repeats where ranks outnumber them
//     the dense block        by the columns of `down`, and the matching rows of `gate_up`
//     embedding and head     by rows
//     routers and vectors    on every rank
//
// Counts need not divide. A block that can't give each rank a part, or whose encoding has no cut
// where one is needed, is left whole on all of them. Nothing is read.
#pragma once

#include "model/description.h"

// The whole must outlive its share, and lends it its vectors.
MUST_USE status shard_create(const model_description *whole, int rank, int ranks,
                             model_description **out);

// Accepts NULL.
void shard_destroy(model_description *share);

// The bytes of a share's weights, once encoded.
size_t shard_bytes(const model_description *share);
