#include "worker/cache/kv_cache.h"

#include <assert.h>
#include <openssl/sha.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

void kv_cache_init(kv_cache *self, const runner_capacity *capacity) {
  self->capacity = *capacity;
  for (int pool = 0; pool < capacity->pool_count; pool++) {
    self->pools[pool] = page_pool_create(capacity->pools[pool].page_count);
  }
  self->tier = host_tier_create(&self->capacity, self->pools);
}

void kv_cache_deinit(kv_cache *self) {
  host_tier_destroy(self->tier);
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
  *table = (page_table){.prompt = *prompt, .page_limit = page_limit};
  for (int pool = 0; pool < POOL_LIMIT; pool++) table->pages[pool] = NEW_ARRAY(int32_t, page_limit);
  table->chain = NEW_ARRAY(page_key, page_limit + 1);
  table->chain[0] = prompt->scope;
}

void page_table_deinit(page_table *table) {
  for (int pool = 0; pool < POOL_LIMIT; pool++) free(table->pages[pool]);
  free(table->chain);
  state_table_deinit(&table->state);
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

static state_pool states_of(const kv_cache *self, page_table *table) {
  int pool = self->capacity.state_pool;
  return (state_pool){self->pools[pool], self->capacity.state_pages, self->tier, pool,
                      &table->user};
}

static const page_key *snapshot_key(page_table *table, int position) {
  return key_of(table, position / PAGE_TOKENS - 1);
}

// Fills the table with the cached pages of its prompt, without holding them. Those that are only in
// the host tier are NO_PAGE. Returns the most pages after which the sequence can resume.
static int find_prefix(const kv_cache *self, page_table *table, int page_limit) {
  int found_from[POOL_LIMIT] = {0};  // where each pool's latest run of cached pages starts
  int longest = table->divergence = 0;
  for (int page = 0; page < page_limit; page++) {
    bool can_resume = true;
    for (int pool = 0; pool < self->capacity.pool_count; pool++) {
      const page_key *key = key_of(table, page);
      table->pages[pool][page] = page_pool_find(self->pools[pool], key);
      if (table->pages[pool][page] == NO_PAGE && !host_tier_has(self->tier, pool, key)) {
        found_from[pool] = page + 1;
      }
      if (found_from[pool] > window_start(self, pool, page_limit)) return longest;
      can_resume &= found_from[pool] <= window_start(self, pool, page + 1);
    }
    if (!can_resume) continue;
    table->divergence = (page + 1) * PAGE_TOKENS;
    if (snapshot_exists(states_of(self, table), key_of(table, page))) longest = page + 1;
  }
  return longest;
}

int kv_cache_match(const kv_cache *self, page_table *table, int limit) {
  return find_prefix(self, table, limit / PAGE_TOKENS) * PAGE_TOKENS;
}

// The further pages that a sequence needs to reach `length`, if it holds those from `first` to
// `end`.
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

// Whether the sequence fits if it resumes after `found` pages, which `find_prefix` has looked up.
static bool fits(const kv_cache *self, const page_table *table, int found, int length,
                 const page_counts *kept) {
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    int first = window_start(self, pool, found);
    int needed = kept->pages[pool] + pages_to_come(self, pool, first, found, length);
    if (pool == self->capacity.state_pool) needed += LEAST_STATES * self->capacity.state_pages;
    for (int page = first; page < found; page++) {
      int32_t cached = table->pages[pool][page];
      needed += cached == NO_PAGE || !page_pool_is_held(self->pools[pool], cached);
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

static void fetch_prefix(kv_cache *self, page_table *table) {
  page_requests requests = {0};
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    table->first[pool] = window_start(self, pool, table->end);
    for (int page = table->first[pool]; page < table->end; page++) {
      ARRAY_PUSH(&requests, (page_request){pool, *key_of(table, page), &table->pages[pool][page]});
    }
  }
  if (self->capacity.state_pages && table->end) {
    state_table_request_origin(&table->state, states_of(self, table), key_of(table, table->end - 1),
                               &requests);
  }
  table->loaded_pages = host_tier_fetch(self->tier, &requests, &table->user);
  table->is_loading = !host_tier_is_ready(self->tier, &table->user);
  free(requests.items);
}

int kv_cache_attach(kv_cache *self, page_table *table, int limit) {
  table->end = table->published = find_prefix(self, table, limit / PAGE_TOKENS);
  fetch_prefix(self, table);
  int length = table->end * PAGE_TOKENS;
  if (!self->capacity.state_pages) return length;
  state_table_attach(&table->state, states_of(self, table));
  table->furthest = table->latest_snapshot = length;
  *(length > table->prompt.length ? &table->reply_snapshot : &table->prompt_snapshot) = length;
  return length;
}

bool kv_cache_extend(kv_cache *self, page_table *table, int length) {
  int end = DIVIDE_UP(length, PAGE_TOKENS);
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    if (page_pool_available(self->pools[pool]) < end - table->end) return false;
  }
  for (; table->end < end; table->end++) {
    for (int pool = 0; pool < self->capacity.pool_count; pool++) {
      table->pages[pool][table->end] = host_tier_take(self->tier, pool, &table->user);
    }
  }
  return true;
}

// ---- Snapshots of the recurrent state

// A snapshot fewer tokens than this after the last one is not worth its memory.
enum { LEAST_SNAPSHOT_GAIN = 2 * PAGE_TOKENS };

// Whether a step that ends at `end` or before should write a snapshot at `position`.
static bool wants_snapshot(const page_table *table, int position, int end) {
  int prompt_end = (table->prompt.length - PROMPT_TAIL_TOKENS) / PAGE_TOKENS * PAGE_TOKENS;
  int spare = SNAPSHOT_LIMIT - table->state.pending_count;
  if (!spare || position - table->latest_snapshot < LEAST_SNAPSHOT_GAIN) return false;
  if (position == prompt_end) return true;

  // The snapshot near the prompt's end matters most. Earlier ones must leave it a place among the
  // pending, and must not be so close that it gains too little.
  bool before_end = position < prompt_end;
  if (before_end && (spare == 1 || prompt_end - position < LEAST_SNAPSHOT_GAIN)) return false;
  if (position % SNAPSHOT_TOKENS == 0 || (before_end && position == table->divergence)) return true;
  return position > table->prompt.length && position % REPLY_SNAPSHOT_TOKENS == 0 &&
         position + REPLY_SNAPSHOT_TOKENS > end;
}

// A snapshot's pages are held until it is published. Until then the sequence must still fit the
// pool on its own, with its own state, the new snapshot, the one it resumed from and the pending
// ones.
static bool has_room_for_snapshot(const kv_cache *self, const page_table *table, int end) {
  const runner_capacity *capacity = &self->capacity;
  int reach = end + DECODE_ROW_LIMIT + capacity->queue_depth * capacity->step_tokens;
  int states = 2 + (table->state.origin != NULL) + table->state.pending_count;
  return page_pool_available(self->pools[capacity->state_pool]) >= capacity->state_pages &&
         MIN(DIVIDE_UP(reach, PAGE_TOKENS), table->page_limit) + states * capacity->state_pages <=
             capacity->pools[capacity->state_pool].page_count;
}

void kv_cache_queue(kv_cache *self, page_table *table, step_sequence *rows) {
  if (!self->capacity.state_pages) return;
  int end = rows->position + rows->position_slack + rows->token_count;
  for (int at = ROUND_UP(table->furthest + 1, PAGE_TOKENS); at <= end; at += PAGE_TOKENS) {
    if (!wants_snapshot(table, at, end) || !has_room_for_snapshot(self, table, end)) continue;
    state_table_add_snapshot(&table->state, states_of(self, table), table->latest_snapshot = at);
  }
  table->furthest = MAX(table->furthest, end);
  rows->states = state_table_queue(&table->state);
}

// Whether this is a periodic snapshot before the prompt's last, which the host tier does not save.
static bool is_early_periodic(const page_table *table, int position) {
  return position % SNAPSHOT_TOKENS == 0 && position + SNAPSHOT_TOKENS < table->prompt.length;
}

// A recurrent state lags up to DECODE_ROW_LIMIT tokens behind its sequence (model/ops/delta_net.h),
// so a snapshot is written for certain only that many tokens later.
static void publish_snapshots(kv_cache *self, page_table *table, int length) {
  static_assert(+PROMPT_TAIL_TOKENS >= DECODE_ROW_LIMIT, "a prompt's last step publishes it");
  state_table *state = &table->state;
  state_table_release_origin(state, states_of(self, table));
  while (state->pending_count && state->positions[0] + DECODE_ROW_LIMIT <= length) {
    int position = state->positions[0];
    state_table_publish(state, states_of(self, table), snapshot_key(table, position),
                        position == table->divergence || !is_early_periodic(table, position));
    if (position <= table->prompt.length) {
      table->prompt_snapshot = position;
      continue;
    }
    if (table->reply_snapshot % SNAPSHOT_TOKENS) {
      snapshot_forget(states_of(self, table), snapshot_key(table, table->reply_snapshot));
    }
    table->reply_snapshot = position;
  }
}

// The snapshots that a next turn may need are kept as long as the pages that go with them.
static void detach_state(kv_cache *self, page_table *table) {
  state_table_detach(&table->state, states_of(self, table));
  const int positions[] = {table->reply_snapshot, table->prompt_snapshot};
  for (size_t i = 0; i < COUNT_OF(positions); i++) {
    if (positions[i]) snapshot_refresh(states_of(self, table), snapshot_key(table, positions[i]));
  }
}

// ---- The end of a step

// The position of the snapshot whose window includes this page, or 0.
static int snapshot_with(const kv_cache *self, const page_table *table, int pool, int page) {
  // The prompt's last token runs again for its logits, so its own page does not count as cached.
  int prompt_pages = (table->prompt.length - 1) / PAGE_TOKENS;
  if (page <= prompt_pages && page >= window_start(self, pool, prompt_pages)) {
    return table->prompt.length;
  }
  int end = ROUND_UP(page + 1, SNAPSHOT_TOKENS / PAGE_TOKENS);
  return page >= window_start(self, pool, end) ? end * PAGE_TOKENS : 0;
}

// Releases a page that has left the sliding window.
static void release_passed(kv_cache *self, page_table *table, int pool, int page) {
  int snapshot = snapshot_with(self, table, pool, page);
  if (snapshot && !is_early_periodic(table, snapshot)) {
    host_tier_want(self->tier, pool, table->pages[pool][page], &table->user);
  }
  page_pool_release(self->pools[pool], table->pages[pool][page], snapshot > 0);
}

void kv_cache_advance(kv_cache *self, page_table *table, int length) {
  for (; table->published < length / PAGE_TOKENS; table->published++) {
    int page = table->published;
    for (int pool = 0; pool < self->capacity.pool_count; pool++) {
      page_pool_publish(self->pools[pool], table->pages[pool][page], key_of(table, page));
      for (; table->first[pool] < window_start(self, pool, page + 1); table->first[pool]++) {
        release_passed(self, table, pool, table->first[pool]);
      }
    }
  }
  publish_snapshots(self, table, length);
}

void kv_cache_detach(kv_cache *self, page_table *table) {
  detach_state(self, table);

  // Later pages are of no use without earlier ones, so they are the first to be evicted.
  for (int pool = 0; pool < self->capacity.pool_count; pool++) {
    for (int page = table->end - 1; page >= table->first[pool]; page--) {
      host_tier_want(self->tier, pool, table->pages[pool][page], &table->user);
      page_pool_release(self->pools[pool], table->pages[pool][page], true);
    }
    table->first[pool] = 0;
  }
  table->end = table->published = 0;
}
