// A guess at which prefixes a worker still has in its cache, from the prompts that it was sent.
//
// A prompt's prefixes are hashed at fixed lengths, called marks. Their spacing grows with the
// length, so that a long prompt has few, and a match is found to within a fifth:
//
//     32  64  96 ... 256  320  384  448  512  640  768  896  1024  1280 ...
//
// This models an LRU cache: a prefix counts as evicted once the worker has computed as many tokens
// as its cache holds since the prefix's last use. The index has a fixed size, and a wrong guess
// costs only time.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "session/prompt.h"

enum { PREFIX_HASH_LIMIT = 64 };  // up to 4 million tokens

typedef struct {
  int count;
  uint64_t hashes[PREFIX_HASH_LIMIT];
} prefix_hashes;

// Hashes can be compared only if they were made with the same seed.
void prefix_hashes_init(prefix_hashes *self, uint64_t seed, const scoped_prompt *prompt);

typedef struct {
  uint32_t tag;
  uint32_t used_at;
} prefix_entry;

typedef struct {
  prefix_entry *entries;
  size_t bucket_count;
  uint32_t cache_tokens;
  uint32_t clock;  // tokens computed; it wraps
} prefix_index;

void prefix_index_init(prefix_index *self, uint32_t cache_tokens);
void prefix_index_deinit(prefix_index *self);

// The length of the longest cached prefix, or 0 if that is below `at_least`.
size_t prefix_index_match(const prefix_index *self, const prefix_hashes *prefixes, size_t at_least);

void prefix_index_add(prefix_index *self, const prefix_hashes *prefixes);

// The worker has filled this much more of its cache.
void prefix_index_age(prefix_index *self, size_t tokens);
