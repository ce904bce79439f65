#include "coordinator/routing/prefix_index.h"

#include <xxhash.h>

#include "base/memory.h"
#include "base/numbers.h"

enum {
  PAGE = 32,
  MARKS_PER_DOUBLING = 4,
  BUCKET_ENTRIES = 8,
  TOKENS_PER_ENTRY = 32,
  BUCKET_LIMIT = 1 << 14,
};

static size_t mark_position(int mark) {
  int pages = mark + 1, doublings = MAX(pages / MARKS_PER_DOUBLING - 1, 0);
  return (size_t)PAGE * (pages - doublings * MARKS_PER_DOUBLING) << doublings;
}

// The first mark at or after a position.
static int mark_from(size_t position) {
  unsigned long pages = MAX(DIVIDE_UP(position, PAGE), 1);
  int doublings = 63 - __builtin_clzl(MAX(pages / MARKS_PER_DOUBLING, 1));
  return (int)((pages - 1) >> doublings) + doublings * MARKS_PER_DOUBLING;
}

void prefix_hashes_init(prefix_hashes *self, uint64_t seed, const scoped_prompt *prompt) {
  uint64_t hash = XXH3_64bits_withSeed(&prompt->scope, sizeof prompt->scope, seed);
  self->count = 0;
  for (int from = 0, to;
       self->count < PREFIX_HASH_LIMIT && (to = (int)mark_position(self->count)) <= prompt->length;
       from = to) {
    hash = XXH3_64bits_withSeed(prompt->tokens + from, (to - from) * sizeof(int32_t), hash);
    int media_count;
    const prompt_media *media = prompt_media_from(prompt, from, to, &media_count);
    if (media) hash = XXH3_64bits_withSeed(media, media_count * sizeof *media, hash);
    self->hashes[self->count++] = hash;
  }
}

void prefix_index_init(prefix_index *self, uint32_t cache_tokens) {
  size_t buckets = MIN(cache_tokens / (TOKENS_PER_ENTRY * BUCKET_ENTRIES) + 1, BUCKET_LIMIT);
  *self = (prefix_index){
      .entries = NEW_ARRAY(prefix_entry, buckets * BUCKET_ENTRIES),
      .bucket_count = buckets,
      .cache_tokens = cache_tokens,
      .clock = cache_tokens,  // so that empty entries count as evicted
  };
}

void prefix_index_deinit(prefix_index *self) {
  free(self->entries);
}

static uint32_t age_of(const prefix_index *self, const prefix_entry *entry) {
  return self->clock - entry->used_at;
}

static prefix_entry *bucket_of(const prefix_index *self, uint64_t hash) {
  return &self->entries[((hash >> 32) * self->bucket_count >> 32) * BUCKET_ENTRIES];
}

// The hash's entry, or else the oldest in its bucket.
static prefix_entry *find_entry(const prefix_index *self, uint64_t hash) {
  prefix_entry *bucket = bucket_of(self, hash), *oldest = bucket;
  for (prefix_entry *each = bucket; each < bucket + BUCKET_ENTRIES; each++) {
    if (each->tag == (uint32_t)hash) return each;
    if (age_of(self, each) > age_of(self, oldest)) oldest = each;
  }
  return oldest;
}

static bool is_cached(const prefix_index *self, uint64_t hash) {
  const prefix_entry *bucket = bucket_of(self, hash);
  for (const prefix_entry *each = bucket; each < bucket + BUCKET_ENTRIES; each++) {
    if (each->tag == (uint32_t)hash) return age_of(self, each) < self->cache_tokens;
  }
  return false;
}

// Using a mark uses all before it, so those that are cached come first.
size_t prefix_index_match(const prefix_index *self, const prefix_hashes *prefixes,
                          size_t at_least) {
  int cached = mark_from(at_least);
  if (cached >= prefixes->count || !is_cached(self, prefixes->hashes[cached])) return 0;
  for (int missing = prefixes->count; cached + 1 < missing;) {
    int middle = (cached + missing) / 2;
    *(is_cached(self, prefixes->hashes[middle]) ? &cached : &missing) = middle;
  }
  return mark_position(cached);
}

void prefix_index_add(prefix_index *self, const prefix_hashes *prefixes) {
  for (int i = prefixes->count - 1; i >= 0; i--) {
    *find_entry(self, prefixes->hashes[i]) =
        (prefix_entry){(uint32_t)prefixes->hashes[i], self->clock};
  }
}

void prefix_index_age(prefix_index *self, size_t tokens) {
  self->clock += tokens;
}
