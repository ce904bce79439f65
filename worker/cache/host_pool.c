#include "worker/cache/host_pool.h"

#include <string.h>

#include "base/map.h"
#include "base/memory.h"
#include "base/numbers.h"

// Without this, tenants that have left would keep their shares for ever.
static const double STALE_SECONDS = 3600;

struct host_account {
  char *tenant;
  int64_t block_count;
  TAILQ_HEAD(, host_page) pages;  // the least recently used first
};

struct host_pool {
  host_layout layout;
  int touched_blocks;  // those from here on were never used
  ARRAY(int32_t) free_blocks;
  map pages[POOL_LIMIT];
  map accounts_by_tenant;
  ARRAY(host_account *) accounts;
  host_account duplicates;
  uint64_t evicted_pages;
};

host_pool *host_pool_create(const host_layout *layout) {
  host_pool *self = NEW(host_pool);
  self->layout = *layout;
  TAILQ_INIT(&self->duplicates.pages);
  return self;
}

static void free_pages(host_account *account) {
  for (host_page *each = TAILQ_FIRST(&account->pages), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    free(each);
  }
}

void host_pool_destroy(host_pool *self) {
  free_pages(&self->duplicates);
  for (size_t i = 0; i < self->accounts.count; i++) {
    free_pages(self->accounts.items[i]);
    free(self->accounts.items[i]->tenant);
    free(self->accounts.items[i]);
  }
  for (int pool = 0; pool < POOL_LIMIT; pool++) map_deinit(&self->pages[pool]);
  map_deinit(&self->accounts_by_tenant);
  free((void *)self->accounts.items);
  free(self->free_blocks.items);
  free(self);
}

host_account *host_pool_account(host_pool *self, const char *tenant) {
  host_account *account = map_get(&self->accounts_by_tenant, tenant, strlen(tenant));
  if (account) return account;
  account = NEW(host_account);
  account->tenant = duplicate(tenant, strlen(tenant));
  TAILQ_INIT(&account->pages);
  map_put(&self->accounts_by_tenant, account->tenant, strlen(tenant), account);
  ARRAY_PUSH(&self->accounts, account);
  return account;
}

host_page *host_pool_find(const host_pool *self, int pool, const page_key *key) {
  return map_get(&self->pages[pool], key, sizeof *key);
}

void host_pool_hold(host_pool *self, host_page *page) {
  if (!page->account) return;
  TAILQ_REMOVE(&page->account->pages, page, link);
  page->account->block_count -= self->layout.page_blocks[page->pool];
  page->account = NULL;
}

void host_pool_keep(host_pool *self, host_page *page, host_account *account, double now) {
  host_pool_hold(self, page);
  page->account = account;
  page->used_at = now;
  account->block_count += self->layout.page_blocks[page->pool];
  TAILQ_INSERT_TAIL(&account->pages, page, link);
}

void host_pool_mark_duplicate(host_pool *self, host_page *page) {
  host_pool_keep(self, page, &self->duplicates, page->used_at);
}

// NULL if all pages are held.
static host_page *choose_victim(const host_pool *self, double now) {
  host_page *victim = TAILQ_FIRST(&self->duplicates.pages);
  if (victim) return victim;
  for (size_t i = 0; i < self->accounts.count; i++) {
    const host_account *account = self->accounts.items[i];
    host_page *oldest = TAILQ_FIRST(&account->pages);
    if (!oldest) continue;
    if (now - oldest->used_at > STALE_SECONDS) return oldest;
    if (!victim || account->block_count > victim->account->block_count) victim = oldest;
  }
  return victim;
}

static void evict(host_pool *self, host_page *page) {
  self->evicted_pages += page->account != &self->duplicates;
  host_pool_hold(self, page);
  map_remove(&self->pages[page->pool], &page->key, sizeof page->key);
  ARRAY_APPEND(&self->free_blocks, page->blocks, self->layout.page_blocks[page->pool]);
  free(page);
}

static int count_free_blocks(const host_pool *self) {
  return (int)self->free_blocks.count + self->layout.block_count - self->touched_blocks;
}

host_page *host_pool_add(host_pool *self, int pool, const page_key *key, double now) {
  int count = self->layout.page_blocks[pool];
  if (!self->layout.block_count || count > self->layout.block_count) return NULL;
  while (count_free_blocks(self) < count) {
    host_page *victim = choose_victim(self, now);
    if (!victim) return NULL;
    evict(self, victim);
  }
  host_page *page = allocate(1, sizeof *page + count * sizeof *page->blocks);
  page->key = *key;
  page->pool = pool;
  for (int i = 0; i < count; i++) {
    page->blocks[i] = self->free_blocks.count ? self->free_blocks.items[--self->free_blocks.count]
                                              : self->touched_blocks++;
  }
  map_put(&self->pages[pool], &page->key, sizeof page->key, page);
  return page;
}

void host_pool_stop_growing(host_pool *self) {
  self->layout.block_count = self->touched_blocks;
}

host_pool_stats host_pool_get_stats(const host_pool *self) {
  int64_t used = self->layout.block_count - count_free_blocks(self) - self->duplicates.block_count;
  return (host_pool_stats){(double)used / MAX(self->layout.block_count, 1), self->evicted_pages};
}
