// The allocator of one pool's KV pages, with reference counts and LRU eviction, like vLLM's
// BlockPool.
//
// A full page may be published under a key that stands for its contents. It can then be found and
// shared until it is taken for something else. Pages that nobody holds are taken in this order:
// those without a key, those with one, and last the snapshots (kv_cache.h). Of the latter two
// kinds, the least recently used go first.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "session/prompt.h"

typedef sha256 page_key;

enum { NO_PAGE = -1 };

typedef struct page_pool page_pool;

page_pool *page_pool_create(int page_count);
void page_pool_destroy(page_pool *self);

// The number of pages that nobody holds.
int page_pool_available(const page_pool *self);

// Allocates a page, evicting its contents. One must be available.
int32_t page_pool_take(page_pool *self);

bool page_pool_is_held(const page_pool *self, int32_t page);

void page_pool_retain(page_pool *self, int32_t page);

// With `snapshot`, a published page is among the last to be taken from now on.
void page_pool_release(page_pool *self, int32_t page, bool snapshot);

// Gives a key to a page that the caller took. A page that had the key loses it.
void page_pool_publish(page_pool *self, int32_t page, const page_key *key);

// Takes a published page's key away.
void page_pool_unpublish(page_pool *self, int32_t page);

// The key of a published page.
const page_key *page_pool_key(const page_pool *self, int32_t page);

// Announces evictions ahead of time. Returns a published page among the next `count` to be taken,
// or NO_PAGE. Pages come in the order of their eviction, and each only once until it is held again.
int32_t page_pool_next_to_go(page_pool *self, int count);

// The page with this key, or NO_PAGE.
int32_t page_pool_find(const page_pool *self, const page_key *key);
