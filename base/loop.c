#include "base/loop.h"

#include <event2/event.h>
#include <event2/thread.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/task_queue.h"

struct loop {
  struct event_base *base;
  struct event *wake;
  pthread_t thread;
  pthread_mutex_t lock;  // guards `posted`
  task_queue posted;
};

struct loop_timer {
  struct event *event;
  queued_task due;
};

// Sockets and timers are looked at this often, however many tasks wait.
enum { TURN_US = 1000 };

static bool take_task(loop *self, queued_task *out) {
  pthread_mutex_lock(&self->lock);
  bool found = task_queue_take(&self->posted, out);
  pthread_mutex_unlock(&self->lock);
  return found;
}

static void run_posted(evutil_socket_t socket, short events, void *context) {
  (void)socket, (void)events;
  loop *self = context;
  double deadline = clock_seconds() + 1e-6 * TURN_US;
  for (queued_task next; take_task(self, &next);) {
    next.run(next.context);
    if (clock_seconds() <= deadline) continue;
    event_active(self->wake, 0, 0);
    return;
  }
}

static void *run_thread(void *context) {
  loop *self = context;
  pthread_setname_np(pthread_self(), "loop");
  event_base_loop(self->base, EVLOOP_NO_EXIT_ON_EMPTY);
  return NULL;
}

static void enable_threads(void) {
  evthread_use_pthreads();
}

static struct event_base *create_base(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, enable_threads);
  struct event_config *config = event_config_new();
  // Without a limit, tasks that keep coming would starve the timers.
  event_config_set_max_dispatch_interval(config, &(struct timeval){0, TURN_US}, 16, 0);
  struct event_base *base = event_base_new_with_config(config);
  event_config_free(config);
  return base;
}

loop *loop_create(void) {
  loop *self = NEW(loop);
  pthread_mutex_init(&self->lock, NULL);
  task_queue_init(&self->posted);
  self->base = create_base();
  self->wake = event_new(self->base, -1, 0, run_posted, self);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  if (!self->base || pthread_create(&self->thread, NULL, run_thread, self) != 0) {
    log_error("out of threads or file descriptors");
    abort();
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return self;
}

void loop_destroy(loop *self) {
  if (!self) return;
  loop_settle(self);
  event_base_loopbreak(self->base);
  pthread_join(self->thread, NULL);
  event_free(self->wake);
  event_base_free(self->base);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

void loop_post_for(loop *self, const char *tenant, loop_task *task, void *context) {
  pthread_mutex_lock(&self->lock);
  task_queue_add(&self->posted, tenant, (queued_task){task, context});
  bool first = self->posted.count == 1;
  pthread_mutex_unlock(&self->lock);
  if (first) event_active(self->wake, 0, 0);
}

void loop_post(loop *self, loop_task *task, void *context) {
  loop_post_for(self, "", task, context);
}

void await_post(sem_t *posted) {
  while (sem_wait(posted) != 0) continue;
}

static void signal_done(void *done) {
  sem_post(done);
}

void loop_invoke(loop *self, loop_task *task, void *context) {
  sem_t done;
  sem_init(&done, 0, 0);
  loop_post(self, task, context);
  loop_post(self, signal_done, &done);
  await_post(&done);
  sem_destroy(&done);
}

typedef struct {
  loop *owner;
  sem_t done;
} barrier;

// Goes to the back of the queue until it is the only task.
static void signal_when_alone(void *context) {
  barrier *waiter = context;
  loop *self = waiter->owner;
  pthread_mutex_lock(&self->lock);
  bool alone = self->posted.count == 0;
  pthread_mutex_unlock(&self->lock);
  if (alone) {
    sem_post(&waiter->done);
  } else {
    loop_post(self, signal_when_alone, waiter);
  }
}

void loop_settle(loop *self) {
  barrier waiter = {.owner = self};
  sem_init(&waiter.done, 0, 0);
  loop_post(self, signal_when_alone, &waiter);
  await_post(&waiter.done);
  sem_destroy(&waiter.done);
}

struct event_base *loop_event_base(loop *self) {
  return self->base;
}

static void run_timer(evutil_socket_t socket, short events, void *context) {
  (void)socket, (void)events;
  loop_timer *self = context;
  self->due.run(self->due.context);
}

loop_timer *loop_timer_create(loop *owner, loop_task *task, void *context) {
  loop_timer *self = NEW(loop_timer);
  self->event = evtimer_new(owner->base, run_timer, self);
  self->due = (queued_task){task, context};
  return self;
}

void loop_timer_destroy(loop_timer *self) {
  if (!self) return;
  event_free(self->event);
  free(self);
}

static void destroy_timer(void *timer) {
  loop_timer_destroy(timer);
}

void loop_timer_dispose(loop *owner, loop_timer *self) {
  loop_invoke(owner, destroy_timer, self);
}

void loop_timer_start(loop_timer *self, double delay_seconds) {
  const double longest_seconds = 1e9;
  long microseconds = lround(1e6 * MIN(MAX(delay_seconds, 0), longest_seconds));
  evtimer_add(self->event, (&(struct timeval){microseconds / 1000000, microseconds % 1000000}));
}

void loop_timer_stop(loop_timer *self) {
  evtimer_del(self->event);
}
