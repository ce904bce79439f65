#include "session/table.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/map.h"
#include "base/metrics.h"
#include "base/random.h"

GAUGE(sessions, "Sessions that are kept.");
GAUGE(session_tokens, "Tokens in all sessions.");
COUNTER(sessions_expired_total, "Sessions dropped for being idle.");

struct session_table {
  session_limits limits;
  map by_id;
  size_t total_tokens;
  TAILQ_HEAD(, session) idle;  // the longest idle first
  loop_timer *expiry;
};

static void expire(void *context) {
  session_table *self = context;
  for (session *oldest; (oldest = TAILQ_FIRST(&self->idle));) {
    double left_seconds = oldest->idle_since + self->limits.idle_seconds - clock_seconds();
    if (left_seconds > 0) {
      loop_timer_start(self->expiry, left_seconds);
      return;
    }
    metric_add(&sessions_expired_total, 1);
    session_remove(self, oldest);
  }
}

session_table *session_table_create(loop *owner, session_limits limits) {
  session_table *self = NEW(session_table);
  self->limits = limits;
  TAILQ_INIT(&self->idle);
  self->expiry = loop_timer_create(owner, expire, self);
  return self;
}

void session_table_destroy(session_table *self) {
  while (!TAILQ_EMPTY(&self->idle)) session_remove(self, TAILQ_FIRST(&self->idle));
  loop_timer_destroy(self->expiry);
  map_deinit(&self->by_id);
  free(self);
}

session *session_find(const session_table *self, byte_string id) {
  return id.len == SESSION_ID_BYTES ? map_get(&self->by_id, id.data, id.len) : NULL;
}

status session_check_room(const session_table *self, const session *existing, size_t length) {
  if (!existing && self->by_id.count >= self->limits.count) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "the server keeps at most %zu sessions: release one, or retry later",
                   self->limits.count);
  }
  size_t before = existing ? existing->tokens.count : 0;
  if (length > before && self->total_tokens + length - before > self->limits.total_tokens) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "sessions may hold at most %zu tokens in all: release one, or retry later",
                   self->limits.total_tokens);
  }
  return ok();
}

session *session_add(session_table *self) {
  session *entry = NEW(session);
  snprintf(entry->id, sizeof entry->id, "%016" PRIx64 "%016" PRIx64, secret_bits(), secret_bits());
  map_put(&self->by_id, entry->id, SESSION_ID_BYTES, entry);
  metric_add(&sessions, 1);
  session_let_go(self, entry);
  return entry;
}

// Takes a session from its holder, or else from the idle list.
static void seize(session_table *self, session *entry, const char *reason) {
  if (entry->holder) {
    call_cancel(entry->holder, failure(STATUS_ABORTED, "%s", reason));
  } else {
    TAILQ_REMOVE(&self->idle, entry, idle);
  }
}

void session_remove(session_table *self, session *entry) {
  seize(self, entry, "the session was released");
  session_replace(self, entry, &(token_list){0});
  map_remove(&self->by_id, entry->id, SESSION_ID_BYTES);
  metric_add(&sessions, -1);
  free(entry);
}

void session_hold(session_table *self, session *entry, call *holder, uint64_t epoch) {
  seize(self, entry, SUPERSEDED);
  entry->holder = holder;
  entry->epoch = epoch;
}

void session_let_go(session_table *self, session *entry) {
  entry->holder = NULL;
  entry->idle_since = clock_seconds();
  if (TAILQ_EMPTY(&self->idle)) loop_timer_start(self->expiry, self->limits.idle_seconds);
  TAILQ_INSERT_TAIL(&self->idle, entry, idle);
}

static void count_tokens(session_table *self, size_t removed, size_t added) {
  self->total_tokens = self->total_tokens - removed + added;
  metric_set(&session_tokens, (double)self->total_tokens);
}

void session_replace(session_table *self, session *entry, token_list *tokens) {
  count_tokens(self, entry->tokens.count, tokens->count);
  free(entry->tokens.items);
  entry->tokens = *tokens;
  *tokens = (token_list){0};
}

void session_append(session_table *self, session *entry, const int32_t *tokens, size_t count) {
  count_tokens(self, 0, count);
  ARRAY_APPEND(&entry->tokens, tokens, count);
}
