#include "worker/cache/kv_cache.h"

#include <openssl/sha.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

void kv_cache_init(kv_cache *self, const runner_capacity *capacity) {
  self->capacity = *capacity;
  for (int pool = 0; pool < capacity->pool_count; pool++) {
    self->pools[pool] = page_pool_create(capacity->pools[pool].page_count);
  }
}

void kv_cache_deinit(kv_cache *self) {
  for (int pool = 0; pool < self->capacity.pool_count; pool++) page_pool_destroy(self->pools[pool]);
}

double kv_cache_usage(const kv_cache *self) {
  double usage = 0;
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    double available = page_pool_available(self->pools[pool]);
    usage = MAX(usage, 1 - available / self->capacity.pools[pool].page_count);
  }
  return usage;
}

// Pools with a window need only a part of each sequence, so the largest pool is the measure.
uint64_t kv_cache_tokens(const runner_capacity *capacity) {
  int pages = 0;
  for (int i = 0; i < capacity->pool_count; i++) pages = MAX(pages, capacity->pools[i].page_count);
  return (uint64_t)pages * PAGE_TOKENS;
}

void page_table_init(page_table *table, const scoped_prompt *prompt, int length_limit) {
  int page_limit = DIVIDE_UP(length_limit, PAGE_TOKENS);
  *table = (page_table){.prompt = *prompt};
  for (int pool = 0; pool < POOL_LIMIT; pool++) table->pages[pool] = NEW_ARRAY(int32_t, page_limit);
  table->chain = NEW_ARRAY(page_key, page_limit + 1);
  table->chain[0] = prompt->scope;
}

void page_table_deinit(page_table *table) {
  for (int pool = 0; pool < POOL_LIMIT; pool++) free(table->pages[pool]);
  free(table->chain);
}

// Hashes on demand, so that a long prompt that is not cached costs a little in each step.
static const page_key *key_of(page_table *table, int page) {
  for (; table->key_count <= page; table->key_count++) {
    struct {
      page_key before;
      int32_t tokens[PAGE_TOKENS];
      prompt_media media[PAGE_TOKENS];
    } link;
    int from = table->key_count * PAGE_TOKENS, media_count;
    const prompt_media *media =
        prompt_media_from(&table->prompt, from, from + PAGE_TOKENS, &media_count);
    link.before = table->chain[table->key_count];
    memcpy(link.tokens, table->prompt.tokens + from, sizeof link.tokens);
    for (int i = 0; i < media_count; i++) link.media[i] = media[i];
    SHA256((const uint8_t *)&link, sizeof link - (PAGE_TOKENS - media_count) * sizeof *media,
           table->chain[table->key_count + 1].bytes);
  }
  return &table->chain[page + 1];
}

// The first page that a sequence needs in order to resume after `page_count` whole pages.
static int window_start(const kv_cache *self, int pool, int page_count) {
  return first_page_seen(page_count * PAGE_TOKENS, self->capacity.pools[pool].window);
}

// Looks pages up into the table, and returns after how many of them a sequence can resume.
static int find_prefix(const kv_cache *self, page_table *table, int page_limit) {
  int found_from[POOL_LIMIT] = {0};
  int longest = 0;
  for (int page = 0; page < page_limit; page++) {
    bool can_resume = true;
    for (int pool = 0; pool < self->capacity.pool_count; pool++) {
      table->pages[pool][page] = page_pool_find(self->pools[pool], key_of(table, page));
      if (table->pages[pool][page] == NO_PAGE) found_from[pool] = page + 1;
      if (found_from[pool] > window_start(self, pool, page_limit)) return longest;
      can_resume &= found_from[pool] <= window_start(self, pool, page + 1);
    }
    if (can_resume) longest = page + 1;
  }
  return longest;
}

int kv_cache_match(const kv_cache *self, page_table *table, int limit) {
  return find_prefix(self, table, limit / PAGE_TOKENS) * PAGE_TOKENS;
}

// Of a sequence that holds the pages from `first` to `end`.
static int pages_to_come(const kv_cache *self, int pool, int first, int end, int length) {
  int queued = self->capacity.queue_depth * self->capacity.step_tokens;
  int most_held = kv_pages_held(&self->capacity.pools[pool], length, queued);
  return MAX(MIN(DIVIDE_UP(length, PAGE_TOKENS) - end, most_held - (end - first)), 0);
}

void kv_cache_count_needed(const kv_cache *self, const page_table *table, int length,
                           page_counts *needed) {
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    needed->pages[pool] += pages_to_come(self, pool, table->first[pool], table->end, length);
  }
}

// With the first `found` pages as `find_prefix` left them in the table.
static bool fits(const kv_cache *self, const page_table *table, int found, int length,
                 const page_counts *kept) {
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    int first = window_start(self, pool, found);
    int needed = kept->pages[pool] + pages_to_come(self, pool, first, found, length);
    for (int page = first; page < found; page++) {
      needed += !page_pool_is_held(self->pools[pool], table->pages[pool][page]);
    }
    if (page_pool_available(self->pools[pool]) < needed) return false;
  }
  return true;
}

// Looks the prefix up only if it could make a difference.
bool kv_cache_has_room(const kv_cache *self, page_table *table, int limit, int length,
                       page_counts kept) {
  return fits(self, table, 0, length, &kept) ||
         fits(self, table, find_prefix(self, table, limit / PAGE_TOKENS), length, &kept);
}

int kv_cache_attach(kv_cache *self, page_table *table, int limit) {
  table->end = table->published = find_prefix(self, table, limit / PAGE_TOKENS);
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    table->first[pool] = window_start(self, pool, table->end);
    for (int page = table->first[pool]; page < table->end; page++) {
      page_pool_retain(self->pools[pool], table->pages[pool][page]);
    }
  }
  return table->end * PAGE_TOKENS;
}

bool kv_cache_extend(kv_cache *self, page_table *table, int length) {
  int end = DIVIDE_UP(length, PAGE_TOKENS);
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    if (page_pool_available(self->pools[pool]) < end - table->end) return false;
  }
  for (; table->end < end; table->end++) {
    for (int pool = 0; pool < self->capacity.pool_count; pool++) {
      table->pages[pool][table->end] = page_pool_take(self->pools[pool]);
    }
  }
  return true;
}

static bool is_in_snapshot(const kv_cache *self, const page_table *table, int pool, int page) {
  // The prompt's last token runs again for its logits, so its own page does not count as cached.
  int prompt_pages = (table->prompt.length - 1) / PAGE_TOKENS;
  if (page <= prompt_pages && page >= window_start(self, pool, prompt_pages)) return true;
  return page >= window_start(self, pool, ROUND_UP(page + 1, SNAPSHOT_TOKENS / PAGE_TOKENS));
}

void kv_cache_advance(kv_cache *self, page_table *table, int length) {
  for (; table->published < length / PAGE_TOKENS; table->published++) {
    int page = table->published;
    for (int pool = 0; pool < self->capacity.pool_count; pool++) {
      page_pool_publish(self->pools[pool], table->pages[pool][page], key_of(table, page));
      for (; table->first[pool] < window_start(self, pool, page + 1); table->first[pool]++) {
        int passed = table->first[pool];
        page_pool_release(self->pools[pool], table->pages[pool][passed],
                          is_in_snapshot(self, table, pool, passed));
      }
    }
  }
}

void kv_cache_detach(kv_cache *self, page_table *table) {
  // Later pages are of no use without earlier ones, so they are the first to be evicted.
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    for (int page = table->end - 1; page >= table->first[pool]; page--) {
      page_pool_release(self->pools[pool], table->pages[pool][page], true);
    }
    table->first[pool] = 0;
  }
  table->end = table->published = 0;
}
