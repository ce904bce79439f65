#include "worker/cache/host_tier.h"

#include "base/numbers.h"

// A step waits for the whole batch that has its page. One of this size takes about a millisecond on
// PCIe 5.
static const size_t BATCH_BYTES = 64 << 20;

// How far ahead of eviction each pool is saved: enough for a long session to take all its pages at
// once without waiting. Pages that are saved early are in both tiers, so they may fill at most 1 /
// AHEAD_DIVISOR of the host tier.
static const size_t MOST_AHEAD_BYTES = (size_t)4 << 30;
enum { AHEAD_DIVISOR = 4 };

// The most that a pool saves ahead in one go, since an urgent copy would queue behind it.
static const size_t ROUND_BYTES = 256 << 20;

typedef struct {
  host_account *account;  // NULL unless it is worth saving
  copy_marks touched;
} device_page;

struct host_tier {
  const runner_capacity *capacity;
  page_pool *const *pools;
  host_pool *host;
  device_page *pages[POOL_LIMIT];
  int ahead_pages[POOL_LIMIT];
  ARRAY(copy_marks) blocks_touched;

  double now;
  copy_marks listed, ended;
  uint64_t copied_bytes[DIRECTION_COUNT];

  // The batches for the next `host_tier_take_copies`. Only the last can still grow.
  ARRAY(copy_batch) batches;
  ARRAY(int32_t) words;
  size_t last_batch_bytes;
};

host_tier *host_tier_create(const runner_capacity *capacity, page_pool *const *pools) {
  host_tier *self = NEW(host_tier);
  self->capacity = capacity;
  self->pools = pools;
  self->host = host_pool_create(&capacity->host);
  for (int pool = 0; pool < capacity->pool_count; pool++) {
    const pool_shape *shape = &capacity->pools[pool];
    self->pages[pool] = NEW_ARRAY(device_page, shape->page_count);
    if (!capacity->host.block_count) continue;
    size_t share = capacity->host.block_count / capacity->host.page_blocks[pool] / AHEAD_DIVISOR /
                   capacity->pool_count;
    self->ahead_pages[pool] = (int)MIN(share, MOST_AHEAD_BYTES / MAX(shape->page_bytes, 1));
  }
  return self;
}

void host_tier_destroy(host_tier *self) {
  host_pool_destroy(self->host);
  for (int pool = 0; pool < POOL_LIMIT; pool++) free(self->pages[pool]);
  free(self->blocks_touched.items);
  free(self->batches.items);
  free(self->words.items);
  free(self);
}

tier_user host_tier_user(host_tier *self, const char *tenant) {
  return (tier_user){.account = host_pool_account(self->host, tenant)};
}

bool host_tier_has(const host_tier *self, int pool, const page_key *key) {
  return host_pool_find(self->host, pool, key) != NULL;
}

// ---- Copies

static copy_marks *marks_of_block(host_tier *self, int32_t block) {
  while (self->blocks_touched.count <= (size_t)block) {
    ARRAY_PUSH(&self->blocks_touched, (copy_marks){0});
  }
  return &self->blocks_touched.items[block];
}

// Returns a batch for a copy that must wait for `after`: the last one if it can join that, or else
// a new one.
static copy_batch *batch_for(host_tier *self, copy_direction direction, copy_marks after) {
  copy_batch *last = self->batches.count ? &self->batches.items[self->batches.count - 1] : NULL;
  if (last && last->direction == direction && self->last_batch_bytes < BATCH_BYTES &&
      after.batches[direction] < self->listed.batches[direction]) {
    return last;
  }
  self->listed.batches[direction]++;
  self->last_batch_bytes = 0;
  ARRAY_PUSH(&self->batches, (copy_batch){.direction = direction});
  return &self->batches.items[self->batches.count - 1];
}

static void list_copy(host_tier *self, copy_direction direction, int32_t page,
                      const host_page *saved) {
  int pool = saved->pool, block_count = self->capacity->host.page_blocks[pool];
  copy_marks *touched = &self->pages[pool][page].touched, after = *touched;
  for (int i = 0; i < block_count; i++) {
    copy_marks_raise(&after, *marks_of_block(self, saved->blocks[i]));
  }
  copy_batch *batch = batch_for(self, direction, after);
  copy_marks_raise(&batch->after, after);
  batch->word_count += 2 + block_count;
  ARRAY_PUSH(&self->words, pool);
  ARRAY_PUSH(&self->words, page);
  ARRAY_APPEND(&self->words, saved->blocks, block_count);

  uint64_t number = touched->batches[direction] = self->listed.batches[direction];
  for (int i = 0; i < block_count; i++) {
    marks_of_block(self, saved->blocks[i])->batches[direction] = number;
  }
  self->last_batch_bytes += self->capacity->pools[pool].page_bytes;
  self->copied_bytes[direction] += self->capacity->pools[pool].page_bytes;
}

// ---- From the device to the host

static void save(host_tier *self, int pool, int32_t page) {
  host_account *account = self->pages[pool][page].account;
  if (!account) return;
  const page_key *key = page_pool_key(self->pools[pool], page);
  host_page *saved = host_pool_find(self->host, pool, key);
  if (!saved) {
    saved = host_pool_add(self->host, pool, key, self->now);
    if (!saved) return;
    list_copy(self, TO_HOST, page, saved);
  }
  host_pool_keep(self->host, saved, account, self->now);
}

// Makes sure that the next `page_count` pages to be evicted are saved, up to ROUND_BYTES of them.
static void save_ahead(host_tier *self, int pool, int page_count) {
  uint64_t limit_bytes = self->copied_bytes[TO_HOST] + ROUND_BYTES;
  for (int32_t page; self->copied_bytes[TO_HOST] < limit_bytes &&
                     (page = page_pool_next_to_go(self->pools[pool], page_count)) != NO_PAGE;) {
    save(self, pool, page);
  }
}

// Whatever writes the page next must wait for its `touched` batches.
static int32_t take(host_tier *self, int pool) {
  save_ahead(self, pool, 1);
  int32_t page = page_pool_take(self->pools[pool]);
  self->pages[pool][page].account = NULL;
  return page;
}

int32_t host_tier_take(host_tier *self, int pool, tier_user *user) {
  int32_t page = take(self, pool);
  copy_marks_raise(&user->awaits, self->pages[pool][page].touched);
  return page;
}

void host_tier_want(host_tier *self, int pool, int32_t page, const tier_user *user) {
  self->pages[pool][page].account = user->account;
}

// ---- From the host to the device

// In three passes. Taking a device page may evict pages from either tier, so the first holds all
// the requested ones where they are. The second takes device pages, which may list copies to the
// host. The third lists the copies to the device, which can then share batches.
int host_tier_fetch(host_tier *self, const page_requests *requests, tier_user *user) {
  const page_request *asked = requests->items;
  host_page **saved = NEW_ARRAY(host_page *, requests->count);
  int loaded = 0;
  for (size_t i = 0; i < requests->count; i++) {
    int pool = asked[i].pool;
    int32_t page = *asked[i].page = page_pool_find(self->pools[pool], &asked[i].key);
    if (page == NO_PAGE) {
      saved[i] = host_pool_find(self->host, pool, &asked[i].key);
      host_pool_hold(self->host, saved[i]);
    } else {
      page_pool_retain(self->pools[pool], page);
    }
  }
  for (size_t i = 0; i < requests->count; i++) {
    if (saved[i]) *asked[i].page = take(self, asked[i].pool);
  }
  for (size_t i = 0; i < requests->count; i++) {
    int pool = asked[i].pool;
    int32_t page = *asked[i].page;
    if (saved[i]) {
      page_pool_publish(self->pools[pool], page, &asked[i].key);
      list_copy(self, TO_DEVICE, page, saved[i]);
      host_pool_mark_duplicate(self->host, saved[i]);
      loaded++;
    }
    host_tier_want(self, pool, page, user);

    // The sequence only reads the page, so it need not wait for a copy to the host.
    copy_marks arrival = {.batches[TO_DEVICE] = self->pages[pool][page].touched.batches[TO_DEVICE]};
    copy_marks_raise(&user->awaits, arrival);
  }
  free((void *)saved);
  return loaded;
}

bool host_tier_is_ready(const host_tier *self, const tier_user *user) {
  return copy_marks_reached(user->awaits, self->ended);
}

// ---- The runner's side

void host_tier_note_progress(host_tier *self, const copy_progress *progress, double now) {
  self->now = now;
  self->ended = progress->ended;
  if (progress->lacks_memory) host_pool_stop_growing(self->host);
}

int host_tier_take_copies(host_tier *self, const copy_batch **out) {
  bool is_idle = self->ended.batches[TO_HOST] == self->listed.batches[TO_HOST];
  for (int pool = 0; is_idle && pool < self->capacity->pool_count; pool++) {
    save_ahead(self, pool, self->ahead_pages[pool]);
  }
  int count = (int)self->batches.count;
  for (int i = 0, at = 0; i < count; at += self->batches.items[i++].word_count) {
    self->batches.items[i].words = self->words.items + at;
  }
  self->batches.count = self->words.count = 0;
  *out = self->batches.items;
  return count;
}

host_tier_stats host_tier_get_stats(const host_tier *self) {
  return (host_tier_stats){host_pool_get_stats(self->host),
                           {self->copied_bytes[TO_HOST], self->copied_bytes[TO_DEVICE]}};
}
