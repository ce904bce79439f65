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

typedef struct {
  loop_task *run;
  void *context;
} posted_task;

typedef ARRAY(posted_task) job_list;

struct loop {
  struct event_base *base;
  struct event *wake;
  pthread_t thread;
  pthread_mutex_t lock;  // guards `posted`
  job_list posted;
  job_list running;
  size_t run_count;  // of `running`
};

struct loop_timer {
  struct event *event;
  posted_task due;
};

// Sockets and timers are looked at this often, however many tasks wait.
enum { TURN_US = 1000 };

static void run_posted(evutil_socket_t socket, short events, void *context) {
  (void)socket, (void)events;
  loop *self = context;
  bool resumes = self->run_count < self->running.count;
  if (!resumes) {
    pthread_mutex_lock(&self->lock);
    job_list batch = self->posted;
    self->posted = self->running;
    self->posted.count = self->run_count = 0;
    self->running = batch;
    pthread_mutex_unlock(&self->lock);
  }
  double deadline = clock_seconds() + 1e-6 * TURN_US;
  while (self->run_count < self->running.count) {
    posted_task next = self->running.items[self->run_count++];
    next.run(next.context);
    if (clock_seconds() > deadline) break;
  }
  // A turn that resumes may have used up the wake-up of tasks that were posted meanwhile.
  if (resumes || self->run_count < self->running.count) event_active(self->wake, 0, 0);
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
  free(self->posted.items);
  free(self->running.items);
  free(self);
}

void loop_post(loop *self, loop_task *task, void *context) {
  pthread_mutex_lock(&self->lock);
  ARRAY_PUSH(&self->posted, (posted_task){task, context});
  bool first = self->posted.count == 1;
  pthread_mutex_unlock(&self->lock);
  if (first) event_active(self->wake, 0, 0);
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
  bool alone = self->running.count == 1 && self->posted.count == 0;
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
  self->due = (posted_task){task, context};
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
