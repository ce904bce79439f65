#include "worker/ranks/watch.h"

#include <math.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "worker/ranks/rank_process.h"

enum { TICK_MS = 50, EXIT_SECONDS = 3, BEATS_PER_TIMEOUT = 20 };

// A stalled step is reported after this many timeouts. So a silent rank is reported first, which
// names the culprit for certain.
static const double STALL_TIMEOUTS = 1.2;

typedef struct {
  contact *who;
  double heard_at;
  runner_progress progress;
} watched;

struct watch {
  int rank;
  double timeout_seconds;
  pthread_t thread;

  // Only the thread uses these. `now` is a clock that advances by at most ten ticks at a time, so
  // that other ranks are not blamed for a time when this process was itself stopped.
  double now;
  double beat_at;
  double moved_at;
  runner_progress progress;

  pthread_mutex_t lock;
  pthread_cond_t changed;
  status health;
  bool destroyed;
  ARRAY(note *) inbox;
  collectives *peers;
  const runner *runner;
  double deadline;
  const char *task;

  watched contacts[RANK_COUNT_LIMIT];
  atomic_int contact_count;
};

status contact_blame(const contact *who, status deed) {
  if (deed.code == STATUS_OK) return deed;
  return failure(deed.code, "rank %d (%s) %s", who->rank, who->place, deed.message);
}

static void unlock_and_announce(watch *self) {
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->lock);
}

// With the lock. Returns false once the clock has passed `deadline`.
static bool await_change(watch *self, double deadline) {
  struct timespec until = {(time_t)deadline, (long)(1e9 * fmod(deadline, 1))};
  return pthread_cond_timedwait(&self->changed, &self->lock, &until) == 0;
}

// Whether a rank may get this note once it is admitted, and its size is that of its kind.
static bool is_well_formed(const note *heard, bool at_rank_0) {
  size_t size_bytes = heard->size_bytes;
  switch ((note_kind)heard->kind) {
    case NOTE_BEAT:
      return size_bytes == sizeof(runner_progress);
    case NOTE_READY:
      return at_rank_0 && size_bytes == sizeof(readiness);
    case NOTE_COMMAND:
      return !at_rank_0 && size_bytes >= sizeof(runner_command) &&
             size_bytes - sizeof(runner_command) ==
                 ((const runner_command *)heard->body)->data_bytes;
    case NOTE_GOODBYE:
      return !at_rank_0 && size_bytes == 0;
    default:
      return false;
  }
}

static status hear(watch *self, watched *from) {
  note *heard;
  bool reported;
  status result = link_receive(&from->who->link, UINT32_MAX, &heard, &reported);
  if (result.code != STATUS_OK) return reported ? result : contact_blame(from->who, result);
  if (!is_well_formed(heard, self->rank == 0)) {
    free(heard);
    return contact_blame(from->who, FOREIGN_NOTE);
  }
  from->heard_at = self->now;
  if (heard->kind == NOTE_READY || heard->kind == NOTE_COMMAND) {
    pthread_mutex_lock(&self->lock);
    ARRAY_PUSH(&self->inbox, heard);
    unlock_and_announce(self);
    return ok();
  }
  if (heard->kind == NOTE_BEAT) memcpy(&from->progress, heard->body, sizeof from->progress);
  if (heard->kind == NOTE_GOODBYE) result = failure(STATUS_CANCELLED, "rank 0 has stopped");
  free(heard);
  return result;
}

static status listen_for_a_tick(watch *self) {
  struct pollfd sockets[RANK_COUNT_LIMIT];
  int count = self->contact_count;
  for (int i = 0; i < count; i++) {
    sockets[i] = (struct pollfd){self->contacts[i].who->link.socket, POLLIN, 0};
  }
  double start = clock_seconds();
  poll(sockets, count, TICK_MS);
  self->now += fmin(clock_seconds() - start, 10e-3 * TICK_MS);
  for (int i = 0; i < count; i++) {
    watched *each = &self->contacts[i];
    if (isnan(each->heard_at)) each->heard_at = self->now;
    if (sockets[i].revents) TRY(hear(self, each));
    if (self->now - each->heard_at <= self->timeout_seconds) continue;
    return contact_blame(
        each->who, failure(STATUS_UNAVAILABLE, "has not answered for %g s", self->timeout_seconds));
  }
  return ok();
}

// Positive if `a` has come further. The 8-bit pulse wraps around, but ranks wait for each other, so
// theirs are never far apart.
static int64_t lead(runner_progress a, runner_progress b) {
  if (a.pulse != b.pulse) return (int8_t)(a.pulse - b.pulse);
  return (int64_t)(a.submitted - b.submitted);
}

// Blames a stall on the rank that has come least far, since the others wait for it.
static status name_laggard(const watch *self) {
  runner_progress least = self->progress;
  const contact *laggard = &(contact){.place = "this process"};
  bool all_level = true;
  for (const watched *each = self->contacts; each < self->contacts + self->contact_count; each++) {
    all_level &= lead(least, each->progress) == 0;
    if (lead(least, each->progress) <= 0) continue;
    least = each->progress;
    laggard = each->who;
  }
  status deed = failure(STATUS_UNAVAILABLE, "has stalled for %g s in step %lu",
                        STALL_TIMEOUTS * self->timeout_seconds, self->progress.collected + 1);
  if (all_level) return failure(deed.code, "every rank %s", deed.message);
  return contact_blame(laggard, deed);
}

// With the lock.
static status check_self(watch *self) {
  TRY(self->health);
  if (self->peers && self->peers->kind->poll) self->peers->kind->poll(self->peers);
  if (self->peers) TRY(collectives_health(self->peers));
  if (clock_seconds() > self->deadline) {
    return failure(STATUS_DEADLINE_EXCEEDED, "rank %d has given up %s", self->rank, self->task);
  }
  runner_progress last = self->progress;
  runner_progress now = self->progress = self->runner ? runner_get_progress(self->runner) : last;
  bool moved = now.collected != last.collected || now.pulse != last.pulse;
  if (moved || now.collected == now.submitted) self->moved_at = self->now;
  bool stalled = self->now - self->moved_at > STALL_TIMEOUTS * self->timeout_seconds;
  return stalled && self->rank == 0 ? name_laggard(self) : ok();
}

static void tell_contacts(watch *self, note_kind kind, note_piece body) {
  for (int i = 0; i < self->contact_count; i++) {
    link_offer(&self->contacts[i].who->link, kind, body);
  }
}

static status keep_watch(watch *self) {
  for (;;) {
    TRY(listen_for_a_tick(self));
    pthread_mutex_lock(&self->lock);
    status result = check_self(self);
    pthread_mutex_unlock(&self->lock);
    TRY(result);
    if (self->now - self->beat_at < self->timeout_seconds / BEATS_PER_TIMEOUT) continue;
    self->beat_at = self->now;
    tell_contacts(self, NOTE_BEAT, PIECE(self->progress));
  }
}

static void spread_failure(watch *self, const status *cause) {
  status told = {cause->code, ""};
  strcpy(told.message, cause->message);  // NOLINT: they are the same size
  for (int i = 0; i < self->contact_count; i++) {
    contact *who = self->contacts[i].who;
    if (who->child) kill(who->child, SIGKILL);
    link_offer(&who->link, NOTE_FAULT, PIECE(told));
    shutdown(who->link.socket, SHUT_WR);
  }
}

static void *run(void *context) {
  watch *self = context;
  watch_fail(self, keep_watch(self));
  status cause = watch_health(self);
  if (cause.code == STATUS_CANCELLED && self->rank == 0) {
    tell_contacts(self, NOTE_GOODBYE, NO_PIECE);
    return NULL;
  }
  if (cause.code != STATUS_CANCELLED) spread_failure(self, &cause);

  // Other threads may be stuck in a driver or in NCCL.
  double deadline = clock_seconds() + EXIT_SECONDS;
  pthread_mutex_lock(&self->lock);
  while (!self->destroyed) {
    if (await_change(self, deadline)) continue;
    log_error("%s; rank %d exits without waiting for its device", cause.message, self->rank);
    _exit(EXIT_FAILURE);
  }
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

watch *watch_create(int rank, double timeout_seconds) {
  watch *self = NEW(watch);
  self->rank = rank;
  self->timeout_seconds = timeout_seconds;
  self->deadline = INFINITY;
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&self->changed, &monotonic);
  pthread_mutex_init(&self->lock, NULL);
  pthread_create(&self->thread, NULL, run, self);
  return self;
}

void watch_destroy(watch *self) {
  pthread_mutex_lock(&self->lock);
  self->destroyed = true;
  unlock_and_announce(self);
  pthread_join(self->thread, NULL);
  for (size_t i = 0; i < self->inbox.count; i++) free(self->inbox.items[i]);
  free(self->inbox.items);
  free(self);
}

void watch_add_contact(watch *self, contact *admitted) {
  link_set_timeout(&admitted->link, self->timeout_seconds);
  self->contacts[self->contact_count] = (watched){admitted, .heard_at = NAN};
  self->contact_count++;
}

void watch_set_peers(watch *self, collectives *peers) {
  pthread_mutex_lock(&self->lock);
  self->peers = peers;
  if (self->health.code != STATUS_OK) collectives_abort(peers, self->health);
  pthread_mutex_unlock(&self->lock);
}

void watch_set_runner(watch *self, const runner *model_runner) {
  pthread_mutex_lock(&self->lock);
  self->runner = model_runner;
  pthread_mutex_unlock(&self->lock);
}

void watch_allow(watch *self, double seconds, const char *task) {
  pthread_mutex_lock(&self->lock);
  self->deadline = clock_seconds() + seconds;
  self->task = task;
  pthread_mutex_unlock(&self->lock);
}

void watch_fail(watch *self, status cause) {
  pthread_mutex_lock(&self->lock);
  if (self->health.code == STATUS_OK) {
    self->health = cause;
    if (self->peers) collectives_abort(self->peers, cause);
  }
  unlock_and_announce(self);
}

status watch_health(watch *self) {
  pthread_mutex_lock(&self->lock);
  status health = self->health;
  pthread_mutex_unlock(&self->lock);
  return health;
}

note *watch_next_note(watch *self, double seconds) {
  double deadline = clock_seconds() + seconds;
  note *next = NULL;
  pthread_mutex_lock(&self->lock);
  while (!self->inbox.count && !self->health.code && await_change(self, deadline)) continue;
  if (self->inbox.count && !self->health.code) {
    next = self->inbox.items[0];
    memmove(self->inbox.items, self->inbox.items + 1, --self->inbox.count * sizeof next);
  }
  pthread_mutex_unlock(&self->lock);
  return next;
}
