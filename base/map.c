// Open addressing with linear probing, at most half full.
#include "base/map.h"

#include <assert.h>
#include <stdbool.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/random.h"

// The slot that holds the key, or the empty one where it belongs.
static map_entry *find_slot(const map *entries, const map_entry *wanted) {
  size_t mask = entries->capacity - 1;
  for (size_t at = wanted->hash & mask;; at = (at + 1) & mask) {
    map_entry *slot = &entries->slots[at];
    if (!slot->value || (slot->hash == wanted->hash && slot->key_bytes == wanted->key_bytes &&
                         memcmp(slot->key, wanted->key, wanted->key_bytes) == 0)) {
      return slot;
    }
  }
}

static map_entry entry_for(const map *entries, const void *key, size_t key_bytes) {
  return (map_entry){key, key_bytes, XXH3_64bits_withSeed(key, key_bytes, entries->seed), NULL};
}

static void grow(map *entries) {
  map old = *entries;
  if (!old.capacity) entries->seed = secret_bits();
  entries->capacity = old.capacity ? 2 * old.capacity : 16;
  entries->slots = NEW_ARRAY(map_entry, entries->capacity);
  for (size_t i = 0; i < old.capacity; i++) {
    if (old.slots[i].value) *find_slot(entries, &old.slots[i]) = old.slots[i];
  }
  free(old.slots);
}

void map_deinit(map *entries) {
  free(entries->slots);
  *entries = (map){0};
}

void *map_get(const map *entries, const void *key, size_t key_bytes) {
  if (!entries->count) return NULL;
  map_entry wanted = entry_for(entries, key, key_bytes);
  return find_slot(entries, &wanted)->value;
}

void *map_put(map *entries, const void *key, size_t key_bytes, void *value) {
  assert(value);
  if (2 * entries->count >= entries->capacity) grow(entries);
  map_entry entry = entry_for(entries, key, key_bytes);
  entry.value = value;
  map_entry *slot = find_slot(entries, &entry);
  void *replaced = slot->value;
  *slot = entry;
  entries->count += !replaced;
  return replaced;
}

void *map_remove(map *entries, const void *key, size_t key_bytes) {
  if (!entries->count) return NULL;
  map_entry wanted = entry_for(entries, key, key_bytes);
  map_entry *slots = entries->slots;
  size_t mask = entries->capacity - 1;
  size_t hole = (size_t)(find_slot(entries, &wanted) - slots);
  void *removed = slots[hole].value;
  if (!removed) return NULL;
  // Pull back each later entry whose probe passes through the hole.
  for (size_t at = (hole + 1) & mask; slots[at].value; at = (at + 1) & mask) {
    if (((at - slots[at].hash) & mask) >= ((at - hole) & mask)) {
      slots[hole] = slots[at];
      hole = at;
    }
  }
  slots[hole].value = NULL;
  entries->count--;
  return removed;
}
