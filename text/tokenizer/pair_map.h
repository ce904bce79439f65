// A hash map from pairs of non-negative integers to a non-negative integer.
//
// Encoding makes several look-ups for each character, so entries are small and hashing is two
// multiplications. The size is fixed at the start. Any thread may read a finished map.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { NONE = -1 };

typedef struct {
  int32_t left, right, value;
} pair_entry;

typedef struct {
  pair_entry *slots;  // at most half full; an empty slot holds NONE
  uint64_t multiplier;
  int bits;
} pair_map;

void pair_map_init(pair_map *pairs, size_t most_entries);
void pair_map_deinit(pair_map *pairs);

// The slot that holds the pair, or the empty one where it belongs.
static inline pair_entry *pair_map_slot(const pair_map *pairs, int32_t left, int32_t right) {
  size_t mask = ((size_t)1 << pairs->bits) - 1;
  uint64_t hash = ((uint64_t)left << 32 | (uint32_t)right) * pairs->multiplier;
  // Consecutive ids fall into runs under some multipliers, which a second round breaks up.
  hash = (hash ^ hash >> 32) * pairs->multiplier;
  for (size_t at = hash >> (64 - pairs->bits);; at = (at + 1) & mask) {
    pair_entry *slot = &pairs->slots[at];
    if (slot->value == NONE || (slot->left == left && slot->right == right)) return slot;
  }
}

// The pair's value, or NONE.
static inline int32_t pair_map_get(const pair_map *pairs, int32_t left, int32_t right) {
  return pair_map_slot(pairs, left, right)->value;
}

static inline void pair_map_put(pair_map *pairs, int32_t left, int32_t right, int32_t value) {
  *pair_map_slot(pairs, left, right) = (pair_entry){left, right, value};
}
