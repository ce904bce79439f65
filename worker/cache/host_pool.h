// The host tier's allocator: which pages it holds, in which blocks of host memory
// (model/state/host_layout.h), and for which tenant.
//
// Freed blocks are reused before new ones, so the tier's memory grows only as it fills. When it is
// full, pages are evicted in this order:
//   1. duplicates, which the device has too;
//   2. those that nobody has used for an hour;
//   3. the least recently used of the tenant that holds the most. So a lone tenant may use it all,
//      and none loses a page to one that has more.
#pragma once

#include <sys/queue.h>

#include "model/state/host_layout.h"
#include "worker/cache/page_pool.h"

typedef struct host_pool host_pool;
typedef struct host_account host_account;  // the pages of one tenant

typedef struct host_page {
  page_key key;
  int pool;
  host_account *account;  // whose eviction list it is in; NULL while it is held
  double used_at;
  TAILQ_ENTRY(host_page) link;
  int32_t blocks[];
} host_page;

host_pool *host_pool_create(const host_layout *layout);
void host_pool_destroy(host_pool *self);

// Finds or creates a tenant's account, which lasts as long as the pool.
host_account *host_pool_account(host_pool *self, const char *tenant);

// NULL if there is none.
host_page *host_pool_find(const host_pool *self, int pool, const page_key *key);

// A new page, which is held, or NULL if held ones leave no room. `now` is in seconds.
host_page *host_pool_add(host_pool *self, int pool, const page_key *key, double now);

// A held page can't be evicted. `keep` makes it evictable again, as the account's most recently
// used page, and `mark_duplicate` as one of the first to go.
void host_pool_hold(host_pool *self, host_page *page);
void host_pool_keep(host_pool *self, host_page *page, host_account *account, double now);
void host_pool_mark_duplicate(host_pool *self, host_page *page);

// Caps the pool at the blocks that it has used so far.
void host_pool_stop_growing(host_pool *self);

typedef struct {
  double usage;            // the share of blocks in use, not counting duplicates
  uint64_t evicted_pages;  // not counting duplicates either
} host_pool_stats;

host_pool_stats host_pool_get_stats(const host_pool *self);
