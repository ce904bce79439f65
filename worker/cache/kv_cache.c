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

bool kv_cache_has_room(const kv_cache *self, int length, int spare_pages) {
  int queued = self->capacity.queue_depth * self->capacity.step_tokens;
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    int needed = kv_pages_held(&self->capacity.pools[pool], length, queued) + spare_pages;
    if (page_pool_available(self->pools[pool]) < needed) return false;
  }
  return true;
}

void page_table_init(page_table *table, const char *tenant, const int32_t *tokens,
                     int prompt_length, int length_limit) {
  int page_limit = DIVIDE_UP(length_limit, PAGE_TOKENS);
  *table = (page_table){.tokens = tokens, .prompt_length = prompt_length};
  for (int pool = 0; pool < POOL_LIMIT; pool++) table->pages[pool] = NEW_ARRAY(int32_t, page_limit);
  table->chain = NEW_ARRAY(page_key, page_limit + 1);
  SHA256((const uint8_t *)tenant, strlen(tenant), table->chain[0].bytes);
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
    } link = {.before = table->chain[table->key_count]};
    memcpy(link.tokens, table->tokens + table->key_count * PAGE_TOKENS, sizeof link.tokens);
    SHA256((const uint8_t *)&link, sizeof link, table->chain[table->key_count + 1].bytes);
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
  int prompt_pages = (table->prompt_length - 1) / PAGE_TOKENS;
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
