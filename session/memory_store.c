#include <assert.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/metrics.h"
#include "base/numbers.h"
#include "session/store.h"
#include "session/tally.h"

GAUGE(sessions, "Sessions that are kept in memory.");
GAUGE(session_tokens, "Tokens in those sessions.");
COUNTER(sessions_expired_total, "Sessions dropped from memory for being idle.");

typedef struct session {
  session_key key;
  token_list tokens;
  uint64_t worker;
  uint64_t last_drawn, epoch, finished;
  bool held;
  double idle_since;
  TAILQ_ENTRY(session) idle;  // unless it is held
} session;

typedef struct {
  session_store base;
  loop *loop;
  session_limits limits;
  map by_key;
  tally counts;
  size_t total_tokens;
  TAILQ_HEAD(, session) idle;  // the longest idle first
  loop_timer *expiry;
} memory_store;

static void set_held(memory_store *self, session *entry, bool held) {
  if (!entry->held) TAILQ_REMOVE(&self->idle, entry, idle);
  entry->held = held;
  if (held) return;
  entry->idle_since = clock_seconds();
  if (TAILQ_EMPTY(&self->idle)) loop_timer_start(self->expiry, self->limits.idle_seconds);
  TAILQ_INSERT_TAIL(&self->idle, entry, idle);
}

static token_list copy_tokens(const token_list *tokens) {
  size_t count = tokens->count;
  return (token_list){count ? duplicate(tokens->items, count * sizeof(int32_t)) : NULL, count,
                      count};
}

static void set_tokens(memory_store *self, session *entry, const token_list *tokens) {
  self->total_tokens = self->total_tokens - entry->tokens.count + tokens->count;
  metric_set(&session_tokens, (double)self->total_tokens);
  free(entry->tokens.items);
  entry->tokens = copy_tokens(tokens);
}

static void drop(memory_store *self, session *entry) {
  set_held(self, entry, true);
  set_tokens(self, entry, &(token_list){0});
  map_remove(&self->by_key, &entry->key, sizeof entry->key);
  tally_add(&self->counts, entry->key.tenant, -1);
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

static status add(memory_store *self, const session_key *key) {
  if (tally_get(&self->counts, key->tenant) >= self->limits.count) {
    return TOO_MANY_SESSIONS(self->limits.count);
  }
  session *entry = NEW(session);
  entry->key = *key;
  entry->held = true;
  map_put(&self->by_key, &entry->key, sizeof entry->key, entry);
  tally_add(&self->counts, key->tenant, 1);
  metric_add(&sessions, 1);
  return ok();
}

static status read_session(memory_store *self, const session_key *key, bool create,
                           opened_session *out) {
  if (create) TRY(add(self, key));
  session *entry = find(self, key);
  if (!entry) return UNKNOWN_SESSION;
  set_held(self, entry, entry->held);
  size_t spare_tokens =
      self->limits.total_tokens - MIN(self->total_tokens, self->limits.total_tokens);
  *out = (opened_session){
      .claim = {++entry->last_drawn, entry->finished},
      .tokens = copy_tokens(&entry->tokens),
      .worker = entry->worker,
      .room_tokens = entry->tokens.count + spare_tokens,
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
    set_tokens(self, entry, change->tokens);
    entry->worker = change->worker;
  }
  set_held(self, entry, change->stage == CALL_RUNNING);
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
  tally_deinit(&self->counts);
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
