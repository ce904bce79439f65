// What a block cuts its weights with, to make one rank's share (shard.h).
#pragma once

#include "base/memory.h"
#include "model/weights/slice.h"

typedef struct {
  int rank;
  int ranks;
  bool *whole_states;  // for each state: some block that uses it can't be split
  ARRAY(matrix *) matrices;
  ARRAY(vector *) vectors;
} sharder;

// Splits `count` items into `parts` ranges of whole units, and returns range `index`. The last also
// takes the remainder.
index_range deal_range(int count, int unit, int index, int parts);

static inline index_range scale_range(index_range range, int factor) {
  return (index_range){range.first * factor, range.count * factor};
}

// This rank's range of `count` items, in multiples of 64 too if there are enough for all ranks.
index_range sharder_deal_round(const sharder *self, int count, int unit);

// Each replaces `*weights`, unless it is NULL, with a slice of it that the sharder owns.
void sharder_cut(sharder *self, matrix **weights, slice_bounds bounds);
void sharder_cut_vector(sharder *self, vector **weights, index_range range);

// Whether all blocks that use a state can be split, given whether this one can.
bool sharder_agree(sharder *self, int state, bool can_split);

// Frees what it has made.
void sharder_clear(sharder *self);
