#include "worker/cache/state_table.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"

// The key of a snapshot's page. Keys are hashes, so flipping some bits makes a collision no
// likelier.
static page_key key_of_part(const page_key *key, uint32_t index) {
  page_key part = *key;
  uint32_t word;
  memcpy(&word, part.bytes, sizeof word);
  word ^= index + 1;
  memcpy(part.bytes, &word, sizeof word);
  return part;
}

static int32_t find_part(state_pool states, const page_key *key, int index) {
  page_key part = key_of_part(key, index);
  return page_pool_find(states.pool, &part);
}

bool snapshot_exists(state_pool states, const page_key *key) {
  for (int i = 0; i < states.pages; i++) {
    page_key part = key_of_part(key, i);
    if (page_pool_find(states.pool, &part) == NO_PAGE &&
        !host_tier_has(states.tier, states.pool_number, &part)) {
      return false;
    }
  }
  return true;
}

void snapshot_refresh(state_pool states, const page_key *key) {
  if (!snapshot_exists(states, key)) return;
  for (int i = 0; i < states.pages; i++) {
    int32_t page = find_part(states, key, i);
    if (page == NO_PAGE) continue;
    page_pool_retain(states.pool, page);
    page_pool_release(states.pool, page, true);
  }
}

void snapshot_forget(state_pool states, const page_key *key) {
  for (int i = 0; i < states.pages; i++) {
    int32_t page = find_part(states, key, i);
    if (page != NO_PAGE) page_pool_unpublish(states.pool, page);
  }
}

static int32_t *take_state(state_pool states) {
  int32_t *pages = NEW_ARRAY(int32_t, states.pages);
  for (int i = 0; i < states.pages; i++) {
    pages[i] = host_tier_take(states.tier, states.pool_number, states.user);
  }
  return pages;
}

// Accepts NULL.
static void release_state(state_pool states, int32_t *pages) {
  for (int i = 0; pages && i < states.pages; i++) page_pool_release(states.pool, pages[i], true);
  free(pages);
}

void state_table_request_origin(state_table *self, state_pool states, const page_key *key,
                                page_requests *requests) {
  self->origin = NEW_ARRAY(int32_t, states.pages);
  for (int i = 0; i < states.pages; i++) {
    ARRAY_PUSH(requests, (page_request){states.pool_number, key_of_part(key, i), &self->origin[i]});
  }
}

void state_table_attach(state_table *self, state_pool states) {
  self->own = take_state(states);
}

void state_table_add_snapshot(state_table *self, state_pool states, int position) {
  assert(self->pending_count < SNAPSHOT_LIMIT);
  self->positions[self->pending_count] = position;
  self->pending[self->pending_count++] = take_state(states);
}

step_states state_table_queue(state_table *self) {
  step_states states = {self->origin && !self->has_run ? self->origin : self->own, self->own,
                        self->pending_count, self->positions, self->pending};
  self->has_run = true;
  return states;
}

void state_table_release_origin(state_table *self, state_pool states) {
  release_state(states, self->origin);
  self->origin = NULL;
}

void state_table_publish(state_table *self, state_pool states, const page_key *key, bool saves) {
  for (int i = 0; i < states.pages; i++) {
    page_key part = key_of_part(key, i);
    page_pool_publish(states.pool, self->pending[0][i], &part);
    if (saves) host_tier_want(states.tier, states.pool_number, self->pending[0][i], states.user);
  }
  release_state(states, self->pending[0]);
  self->pending_count--;
  memmove(self->positions, self->positions + 1, self->pending_count * sizeof *self->positions);
  memmove((void *)self->pending, (void *)(self->pending + 1),
          self->pending_count * sizeof *self->pending);
}

void state_table_detach(state_table *self, state_pool states) {
  for (int i = 0; i < self->pending_count; i++) release_state(states, self->pending[i]);
  release_state(states, self->origin);
  release_state(states, self->own);
  *self = (state_table){0};
}

void state_table_deinit(state_table *self) {
  state_table_detach(self, (state_pool){0});
}
