#include "text/tokenizer/pair_map.h"

#include "base/memory.h"
#include "base/random.h"

void pair_map_init(pair_map *pairs, size_t most_entries) {
  // The multiplier is random, so that no file can make look-ups slow.
  pairs->multiplier = secret_bits() | 1;
  pairs->bits = 1;
  while ((size_t)1 << pairs->bits < 2 * most_entries) pairs->bits++;
  size_t capacity = (size_t)1 << pairs->bits;
  pairs->slots = NEW_ARRAY(pair_entry, capacity);
  for (size_t i = 0; i < capacity; i++) pairs->slots[i].value = NONE;
}

void pair_map_deinit(pair_map *pairs) {
  free(pairs->slots);
}
