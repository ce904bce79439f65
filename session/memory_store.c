// The session store of session/store.h, in this process's memory.
#include <assert.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "session/store.h"

GAUGE(sessions, "Sessions that are kept in memory.");
GAUGE(session_tokens, "Tokens in those sessions.");
COUNTER(sessions_expired_total, "Sessions dropped from memory for being idle.");

typedef struct session session;

// Exists while it has sessions.
typedef struct {
  char name[NAME_LIMIT_BYTES + 1];
  size_t session_count, token_count;
  TAILQ_HEAD(, session) idle;  // the longest idle first
} tenant;

struct session {
  session_key key;
  tenant *owner;
  token_list tokens;
  session_images *images;
  uint64_t worker;
  uint64_t last_drawn, epoch, finished;
  bool held;
  double idle_since;
  TAILQ_ENTRY(session) idle, owner_idle;  // unless it is held
};

typedef struct {
  session_store base;
  loop *loop;
  session_limits limits;
  map by_key;
  map tenants;  // by name
  size_t total_tokens;
  TAILQ_HEAD(, session) idle;  // the longest idle first
  loop_timer *expiry;
} memory_store;

static void set_held(memory_store *self, session *entry, bool held) {
  if (!entry->held) {
    TAILQ_REMOVE(&self->idle, entry, idle);
    TAILQ_REMOVE(&entry->owner->idle, entry, owner_idle);
  }
  entry->held = held;
  if (held) return;
  entry->idle_since = clock_seconds();
  if (TAILQ_EMPTY(&self->idle)) loop_timer_start(self->expiry, self->limits.idle_seconds);
  TAILQ_INSERT_TAIL(&self->idle, entry, idle);
  TAILQ_INSERT_TAIL(&entry->owner->idle, entry, owner_idle);
}

static token_list copy_tokens(const token_list *tokens) {
  size_t count = tokens->count;
  return (token_list){count ? duplicate(tokens->items, count * sizeof(int32_t)) : NULL, count,
                      count};
}

static size_t size_of(const session *entry) {
  return entry->tokens.count + session_images_tokens(entry->images);
}

static void set_tokens(memory_store *self, session *entry, const token_list *tokens,
                       const session_images *images) {
  size_t before = size_of(entry);
  free(entry->tokens.items);
  message_free((message *)entry->images);
  entry->tokens = copy_tokens(tokens);
  entry->images = session_images_copy(images);
  size_t after = size_of(entry);
  self->total_tokens = self->total_tokens - before + after;
  entry->owner->token_count = entry->owner->token_count - before + after;
  metric_set(&session_tokens, (double)self->total_tokens);
}

static void drop(memory_store *self, session *entry) {
  set_held(self, entry, true);
  set_tokens(self, entry, &(token_list){0}, NULL);
  map_remove(&self->by_key, &entry->key, sizeof entry->key);
  if (--entry->owner->session_count == 0) {
    free(map_remove(&self->tenants, entry->key.tenant, strlen(entry->key.tenant)));
  }
  metric_add(&sessions, -1);
  free(entry);
}

static void expire(void *context) {
  memory_store *self = context;
  for (session *oldest; (oldest = TAILQ_FIRST(&self->idle));) {
    double left_seconds = oldest->idle_since + self->limits.idle_seconds - clock_seconds();
    if (left_seconds > 0) {
      loop_timer_start(self->expiry, left_seconds);
      return;
    }
    metric_add(&sessions_expired_total, 1);
    drop(self, oldest);
  }
}

static session *find(const memory_store *self, const session_key *key) {
  return map_get(&self->by_key, key, sizeof *key);
}

// ---- Sharing the room

static size_t equal_share(const memory_store *self) {
  return self->limits.total_tokens / self->tenants.count;
}

// The tenant with the most tokens, among those that have an idle session to evict, or NULL.
static tenant *largest_tenant(const memory_store *self) {
  tenant *largest = NULL;
  for (size_t i = 0; i < self->tenants.capacity; i++) {
    tenant *each = self->tenants.slots[i].value;
    if (!each || TAILQ_EMPTY(&each->idle)) continue;
    if (!largest || each->token_count > largest->token_count) largest = each;
  }
  return largest;
}

// The tokens that a tenant may add: what is free, or else what `make_room` would evict for it.
static size_t room_for(const memory_store *self, const tenant *asking) {
  size_t limit = self->limits.total_tokens, own = asking->token_count;
  const tenant *largest = largest_tenant(self);
  size_t level = MAX(equal_share(self), largest ? (largest->token_count + own) / 2 : 0);
  return MAX(limit - MIN(self->total_tokens, limit), level - MIN(own, level));
}

static bool must_give_way(const memory_store *self, const tenant *victim, const tenant *grown) {
  return self->total_tokens > self->limits.total_tokens && victim && !TAILQ_EMPTY(&victim->idle) &&
         victim->token_count > MAX(equal_share(self), grown->token_count);
}

static void make_room(memory_store *self, const tenant *grown) {
  for (tenant *victim = NULL; self->total_tokens > self->limits.total_tokens;) {
    if (!must_give_way(self, victim, grown)) victim = largest_tenant(self);
    if (!must_give_way(self, victim, grown)) return;
    session *oldest = TAILQ_FIRST(&victim->idle);
    if (victim->session_count == 1) victim = NULL;
    drop(self, oldest);  // NOLINT(clang-analyzer-unix.Malloc): it leaves the list as it is freed
    count_evicted_sessions(1);
  }
}

// ---- Operations

static status add(memory_store *self, const session_key *key) {
  tenant *owner = map_get(&self->tenants, key->tenant, strlen(key->tenant));
  if ((owner ? owner->session_count : 0) >= self->limits.count) {
    return TOO_MANY_SESSIONS(self->limits.count);
  }
  if (!owner) {
    owner = NEW(tenant);
    memcpy(owner->name, key->tenant, sizeof owner->name);
    TAILQ_INIT(&owner->idle);
    map_put(&self->tenants, owner->name, strlen(owner->name), owner);
  }
  owner->session_count++;
  session *entry = NEW(session);
  *entry = (session){.key = *key, .owner = owner, .held = true};
  map_put(&self->by_key, &entry->key, sizeof entry->key, entry);
  metric_add(&sessions, 1);
  return ok();
}

static status read_session(memory_store *self, const session_key *key, bool create,
                           opened_session *out) {
  if (create) TRY(add(self, key));
  session *entry = find(self, key);
  if (!entry) return UNKNOWN_SESSION;
  set_held(self, entry, entry->held);
  *out = (opened_session){
      .claim = {++entry->last_drawn, entry->finished},
      .tokens = copy_tokens(&entry->tokens),
      .images = session_images_copy(entry->images),
      .worker = entry->worker,
      .room_tokens = size_of(entry) + room_for(self, entry->owner),
  };
  return ok();
}

static void open_session(session_store *base, const session_key *key, bool create, store_done *done,
                         void *context) {
  opened_session opened;
  status result = read_session((memory_store *)base, key, create, &opened);
  done(context, &result, result.code == STATUS_OK ? &opened : NULL);
}

static status apply(memory_store *self, session *entry, const session_change *change) {
  if (!entry) return RELEASED;
  if (change->claim.epoch < entry->epoch) return SUPERSEDED;
  if (change->claim.basis != entry->finished) return OUTDATED;
  entry->epoch = change->claim.epoch;
  if (change->stage == CALL_FINISHED) entry->finished = entry->epoch;
  if (change->tokens) {
    set_tokens(self, entry, change->tokens, change->images);
    entry->worker = change->worker;
  }
  set_held(self, entry, change->stage == CALL_RUNNING);
  if (change->tokens) make_room(self, entry->owner);
  return ok();
}

static void write_session(session_store *base, const session_key *key, const session_change *change,
                          store_done *done, void *context) {
  memory_store *self = (memory_store *)base;
  status result = apply(self, find(self, key), change);
  done(context, &result, NULL);
}

static void remove_session(session_store *base, const session_key *key, store_done *done,
                           void *context) {
  memory_store *self = (memory_store *)base;
  session *entry = find(self, key);
  if (entry) drop(self, entry);
  done(context, &(status){.code = STATUS_OK}, NULL);
}

static void drop_all(void *context) {
  memory_store *self = context;
  while (!TAILQ_EMPTY(&self->idle)) drop(self, TAILQ_FIRST(&self->idle));
  loop_timer_destroy(self->expiry);
}

static void destroy(session_store *base) {
  memory_store *self = (memory_store *)base;
  loop_invoke(self->loop, drop_all, self);
  assert(self->by_key.count == 0);
  map_deinit(&self->by_key);
  map_deinit(&self->tenants);
  free(self);
}

session_store *memory_store_create(loop *owner, session_limits limits) {
  memory_store *self = NEW(memory_store);
  self->base = (session_store){open_session, write_session, remove_session, destroy};
  self->loop = owner;
  self->limits = limits;
  TAILQ_INIT(&self->idle);
  self->expiry = loop_timer_create(owner, expire, self);
  return &self->base;
}
