#include "cpu/team.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"

// Long enough to bridge the gap between two operations of a step.
static const double SPIN_SECONDS = 50e-6;

enum { SHARES_PER_THREAD = 2 };

struct team {
  int size;  // the threads that were asked for
  int helper_count;
  pthread_t *helpers;
  pthread_mutex_t mutex;
  pthread_cond_t started;
  pthread_cond_t finished;
  atomic_bool closing;

  // The current loop. Only a thread that holds one of its items may read the first three.
  team_task *task;
  const void *context;
  int count;
  atomic_int unclaimed;
  atomic_int unfinished;
};

static bool is_wanted(team *self) {
  return self->unclaimed > 0 || self->closing;
}

static bool is_finished(team *self) {
  return self->unfinished == 0;
}

static void await(team *self, bool (*condition)(team *), pthread_cond_t *event) {
  for (double end = clock_seconds() + SPIN_SECONDS; clock_seconds() < end;) {
    if (condition(self)) return;
  }
  pthread_mutex_lock(&self->mutex);
  while (!condition(self)) pthread_cond_wait(event, &self->mutex);
  pthread_mutex_unlock(&self->mutex);
}

static void announce(team *self, pthread_cond_t *event) {
  pthread_mutex_lock(&self->mutex);
  pthread_cond_broadcast(event);
  pthread_mutex_unlock(&self->mutex);
}

// Neighbouring items read neighbouring memory, so a thread claims a run of them. Runs shrink with
// what is left, so that the threads end together.
static void take_items(team *self) {
  for (int left; (left = self->unclaimed) > 0;) {
    int share = DIVIDE_UP(left, SHARES_PER_THREAD * self->size);
    if (!atomic_compare_exchange_weak(&self->unclaimed, &left, left - share)) continue;
    for (int i = 0; i < share; i++) self->task(self->context, self->count - left + i);
    if (atomic_fetch_sub(&self->unfinished, share) == share) announce(self, &self->finished);
  }
}

static void *help(void *context) {
  team *self = context;
  while (!self->closing) {
    await(self, is_wanted, &self->started);
    take_items(self);
  }
  return NULL;
}

team *team_create(int threads) {
  team *self = NEW(team);
  self->size = threads;
  pthread_mutex_init(&self->mutex, NULL);
  pthread_cond_init(&self->started, NULL);
  pthread_cond_init(&self->finished, NULL);
  self->helpers = NEW_ARRAY(pthread_t, threads);
  for (int i = 1; i < threads; i++) {
    if (pthread_create(&self->helpers[self->helper_count], NULL, help, self) == 0) {
      self->helper_count++;
    }
  }
  return self;
}

void team_destroy(team *self) {
  self->closing = true;
  announce(self, &self->started);
  for (int i = 0; i < self->helper_count; i++) pthread_join(self->helpers[i], NULL);
  free(self->helpers);
  free(self);
}

void team_run(team *self, int count, team_task *task, const void *context) {
  if (count == 1) {
    task(context, 0);
    return;
  }
  self->task = task;
  self->context = context;
  self->count = count;
  self->unfinished = count;
  self->unclaimed = count;
  announce(self, &self->started);
  take_items(self);
  await(self, is_finished, &self->finished);
}
