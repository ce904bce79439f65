// A hash map from byte strings to pointers.
//
// The map borrows its keys: each must stay unchanged while its entry exists, so it usually lives
// inside the value. Hashes are seeded at random, so no input can make look-ups slow. A zeroed map
// is empty. Calls that change a map need exclusive access to it.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
  const void *key;
  size_t key_bytes;
  uint64_t hash;
  void *value;  // NULL in an empty slot
} map_entry;

typedef struct {
  map_entry *slots;
  size_t capacity;
  size_t count;
  uint64_t seed;
} map;

void map_deinit(map *entries);

// The key's value, or NULL.
void *map_get(const map *entries, const void *key, size_t key_bytes);

// Sets the key's value, which must not be NULL. Returns the value that it replaced, or NULL.
void *map_put(map *entries, const void *key, size_t key_bytes, void *value);

// Removes the key. Returns its value, or NULL.
void *map_remove(map *entries, const void *key, size_t key_bytes);
