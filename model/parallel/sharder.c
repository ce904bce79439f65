#include "model/parallel/sharder.h"

enum { ROUND_SIZE = 64 };  // The GPU's products take columns 64 at a time.

index_range deal_range(int count, int unit, int index, int parts) {
  int first = (int)((int64_t)(count / unit) * index / parts) * unit;
  int end = (int)((int64_t)(count / unit) * (index + 1) / parts) * unit;
  return (index_range){first, (index + 1 == parts ? count : end) - first};
}

index_range sharder_deal_round(const sharder *self, int count, int unit) {
  int round = unit;
  while (round % ROUND_SIZE) round += unit;
  return deal_range(count, count / round >= self->ranks ? round : unit, self->rank, self->ranks);
}

void sharder_cut(sharder *self, matrix **weights, slice_bounds bounds) {
  if (!*weights) return;
  *weights = slice_create(*weights, bounds);
  ARRAY_PUSH(&self->matrices, *weights);
}

void sharder_cut_vector(sharder *self, vector **weights, index_range range) {
  if (!*weights) return;
  vector part = {.length = range.count, .values = (*weights)->values + range.first};
  *weights = duplicate(&part, sizeof part);
  ARRAY_PUSH(&self->vectors, *weights);
}

bool sharder_agree(sharder *self, int state, bool can_split) {
  self->whole_states[state] |= !can_split;
  return !self->whole_states[state];
}

void sharder_clear(sharder *self) {
  for (size_t i = 0; i < self->matrices.count; i++) slice_destroy(self->matrices.items[i]);
  for (size_t i = 0; i < self->vectors.count; i++) free(self->vectors.items[i]);
  free(self->matrices.items);
  free(self->vectors.items);
  *self = (sharder){self->rank, self->ranks, .whole_states = self->whole_states};
}
