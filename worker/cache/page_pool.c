#include "worker/cache/page_pool.h"

#include <assert.h>
#include <sys/queue.h>

#include "base/map.h"
#include "base/memory.h"

// In the order of eviction.
typedef enum { WORTH_NOTHING, WORTH_PUBLISHED, WORTH_SNAPSHOT, WORTH_COUNT } page_worth;

typedef struct page_state {
  int holders;
  page_worth worth;
  page_key key;
  bool announced;                // `page_pool_next_to_go` has returned it
  TAILQ_ENTRY(page_state) link;  // in `unused[worth]` while nobody holds it
} page_state;

struct page_pool {
  page_state *pages;
  int available;
  TAILQ_HEAD(, page_state) unused[WORTH_COUNT];
  map published;

  // In each list the announced pages come first. Empty pages all count as announced.
  int announced_counts[WORTH_COUNT];
  page_state *first_unannounced[WORTH_COUNT];
};

static void add_unused(page_pool *self, page_state *page) {
  // Reusing the latest empty page leaves memory that was never needed untouched.
  if (page->worth == WORTH_NOTHING) {
    TAILQ_INSERT_HEAD(&self->unused[WORTH_NOTHING], page, link);
  } else {
    TAILQ_INSERT_TAIL(&self->unused[page->worth], page, link);
    if (!self->first_unannounced[page->worth]) self->first_unannounced[page->worth] = page;
  }
  page->announced = page->worth == WORTH_NOTHING;
  self->announced_counts[page->worth] += page->announced;
  self->available++;
}

static void remove_unused(page_pool *self, page_state *page) {
  page_state **first = &self->first_unannounced[page->worth];
  if (*first == page) *first = TAILQ_NEXT(page, link);
  self->announced_counts[page->worth] -= page->announced;
  TAILQ_REMOVE(&self->unused[page->worth], page, link);
  self->available--;
}

page_pool *page_pool_create(int page_count) {
  page_pool *self = NEW(page_pool);
  self->pages = NEW_ARRAY(page_state, page_count);
  for (int worth = 0; worth < WORTH_COUNT; worth++) TAILQ_INIT(&self->unused[worth]);
  for (int i = page_count - 1; i >= 0; i--) add_unused(self, &self->pages[i]);
  return self;
}

void page_pool_destroy(page_pool *self) {
  map_deinit(&self->published);
  free(self->pages);
  free(self);
}

int page_pool_available(const page_pool *self) {
  return self->available;
}

static void unpublish(page_pool *self, page_state *page) {
  map_remove(&self->published, &page->key, sizeof page->key);
  if (page->holders == 0) remove_unused(self, page);
  page->worth = WORTH_NOTHING;
  if (page->holders == 0) add_unused(self, page);
}

int32_t page_pool_take(page_pool *self) {
  assert(self->available > 0);
  page_state *page = NULL;
  for (int worth = 0; !page; worth++) page = TAILQ_FIRST(&self->unused[worth]);
  if (page->worth != WORTH_NOTHING) unpublish(self, page);
  page_pool_retain(self, page - self->pages);
  return page - self->pages;
}

bool page_pool_is_held(const page_pool *self, int32_t page) {
  return self->pages[page].holders > 0;
}

void page_pool_retain(page_pool *self, int32_t page) {
  page_state *state = &self->pages[page];
  if (state->holders++ == 0) remove_unused(self, state);
}

void page_pool_release(page_pool *self, int32_t page, bool snapshot) {
  page_state *state = &self->pages[page];
  assert(state->holders > 0);
  if (snapshot && state->worth == WORTH_PUBLISHED) state->worth = WORTH_SNAPSHOT;
  if (--state->holders == 0) add_unused(self, state);
}

void page_pool_publish(page_pool *self, int32_t page, const page_key *key) {
  page_state *state = &self->pages[page];
  assert(state->holders == 1 && state->worth == WORTH_NOTHING);
  page_state *earlier = map_get(&self->published, key, sizeof *key);
  state->worth = earlier ? earlier->worth : WORTH_PUBLISHED;
  if (earlier) unpublish(self, earlier);
  state->key = *key;
  map_put(&self->published, &state->key, sizeof state->key, state);
}

void page_pool_unpublish(page_pool *self, int32_t page) {
  unpublish(self, &self->pages[page]);
}

const page_key *page_pool_key(const page_pool *self, int32_t page) {
  return &self->pages[page].key;
}

int32_t page_pool_next_to_go(page_pool *self, int count) {
  for (int worth = 0; worth < WORTH_COUNT; worth++) {
    count -= self->announced_counts[worth];
    if (count <= 0) break;
    page_state *page = self->first_unannounced[worth];
    if (!page) continue;
    self->first_unannounced[worth] = TAILQ_NEXT(page, link);
    self->announced_counts[worth]++;
    page->announced = true;
    return page - self->pages;
  }
  return NO_PAGE;
}

int32_t page_pool_find(const page_pool *self, const page_key *key) {
  const page_state *page = map_get(&self->published, key, sizeof *key);
  return page ? page - self->pages : NO_PAGE;
}
