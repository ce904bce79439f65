#include "base/thread_pool.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/numbers.h"

// How many tasks of a kind run at once, and the further threads for tenants that have none running.
enum { LEAST_WIDTH = 2, MOST_WIDTH = 16, SPARE_THREADS = 16 };

// Against a thread of normal priority, a slow task gets a quarter of a core.
enum { SLOW_NICENESS = 5 };

typedef struct posted_task {
  pool_task *run;
  void *context;
  STAILQ_ENTRY(posted_task) link;
} posted_task;

// Exists while the tenant has a task that waits or runs.
typedef struct tenant_queue {
  char *tenant;
  int running;
  STAILQ_HEAD(, posted_task) tasks;
  TAILQ_ENTRY(tenant_queue) link;
} tenant_queue;

// The threads and tasks of one kind.
typedef struct {
  const char *name;
  int width, niceness;

  pthread_mutex_t lock;  // guards the rest
  pthread_cond_t has_work;
  TAILQ_HEAD(, tenant_queue) queues;  // the least recently served first
  ARRAY(pthread_t) threads;
  int running;
  bool stopping;
} lane;

struct thread_pool {
  lane lanes[TASK_KINDS];
};

// The queue whose first task may start now, or NULL.
static tenant_queue *next_queue(const lane *self) {
  tenant_queue *best = NULL, *each;
  TAILQ_FOREACH(each, &self->queues, link) {
    if (!STAILQ_EMPTY(&each->tasks) && (!best || each->running < best->running)) best = each;
  }
  return best && (self->running < self->width || best->running == 0) ? best : NULL;
}

static void *run_thread(void *context);

// Wakes or starts one thread if a task may start. That thread calls this too, so the wake-ups chain
// until every such task runs.
static void wake_thread(lane *self) {
  if (!next_queue(self)) return;
  if (self->running < (int)self->threads.count) {
    pthread_cond_signal(&self->has_work);
    return;
  }
  if (self->running == self->width + SPARE_THREADS) return;
  pthread_t thread;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  if (pthread_create(&thread, NULL, run_thread, self) == 0) ARRAY_PUSH(&self->threads, thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (self->threads.count > 0) return;
  log_error("out of threads");
  abort();
}

// Gives up the lock while the task runs.
static void run_first_task(lane *self, tenant_queue *queue) {
  posted_task *task = STAILQ_FIRST(&queue->tasks);
  STAILQ_REMOVE_HEAD(&queue->tasks, link);
  TAILQ_REMOVE(&self->queues, queue, link);
  TAILQ_INSERT_TAIL(&self->queues, queue, link);
  queue->running++;
  self->running++;
  wake_thread(self);
  pthread_mutex_unlock(&self->lock);
  task->run(task->context);
  free(task);
  pthread_mutex_lock(&self->lock);
  self->running--;
  if (--queue->running > 0 || !STAILQ_EMPTY(&queue->tasks)) return;
  TAILQ_REMOVE(&self->queues, queue, link);
  free(queue->tenant);
  free(queue);
}

static void *run_thread(void *context) {
  lane *self = context;
  pthread_setname_np(pthread_self(), self->name);
  setpriority(PRIO_PROCESS, 0, self->niceness);  // on Linux, of this thread alone
  pthread_mutex_lock(&self->lock);
  for (tenant_queue *next; (next = next_queue(self)) || !self->stopping;) {
    if (next) {
      run_first_task(self, next);
    } else {
      pthread_cond_wait(&self->has_work, &self->lock);
    }
  }
  pthread_mutex_unlock(&self->lock);
  return NULL;
}

thread_pool *thread_pool_create(const char *name) {
  int cores = machine_cores();
  thread_pool *self = NEW(thread_pool);
  for (task_kind kind = 0; kind < TASK_KINDS; kind++) {
    lane *each = &self->lanes[kind];
    each->name = name;
    each->width = MIN(MAX(cores, LEAST_WIDTH), MOST_WIDTH);
    each->niceness = getpriority(PRIO_PROCESS, 0) + (kind == TASK_SLOW ? SLOW_NICENESS : 0);
    pthread_mutex_init(&each->lock, NULL);
    pthread_cond_init(&each->has_work, NULL);
    TAILQ_INIT(&each->queues);
  }
  return self;
}

// The last tasks may start further threads, so the count is read under the lock.
static void stop_lane(lane *self) {
  pthread_mutex_lock(&self->lock);
  self->stopping = true;
  pthread_cond_broadcast(&self->has_work);
  for (size_t i = 0; i < self->threads.count; i++) {
    pthread_t thread = self->threads.items[i];
    pthread_mutex_unlock(&self->lock);
    pthread_join(thread, NULL);
    pthread_mutex_lock(&self->lock);
  }
  pthread_mutex_unlock(&self->lock);
  pthread_cond_destroy(&self->has_work);
  pthread_mutex_destroy(&self->lock);
  free(self->threads.items);
}

void thread_pool_destroy(thread_pool *self) {
  if (!self) return;
  for (task_kind kind = 0; kind < TASK_KINDS; kind++) stop_lane(&self->lanes[kind]);
  free(self);
}

static tenant_queue *queue_of(lane *self, const char *tenant) {
  tenant_queue *queue;
  TAILQ_FOREACH(queue, &self->queues, link) {
    if (strcmp(queue->tenant, tenant) == 0) return queue;
  }
  queue = NEW(tenant_queue);
  queue->tenant = duplicate(tenant, strlen(tenant));
  STAILQ_INIT(&queue->tasks);
  TAILQ_INSERT_TAIL(&self->queues, queue, link);
  return queue;
}

void thread_pool_post(thread_pool *self, task_kind kind, const char *tenant, pool_task *task,
                      void *context) {
  lane *chosen = &self->lanes[kind];
  posted_task *posted = NEW(posted_task);
  *posted = (posted_task){.run = task, .context = context};
  pthread_mutex_lock(&chosen->lock);
  tenant_queue *queue = queue_of(chosen, tenant);
  STAILQ_INSERT_TAIL(&queue->tasks, posted, link);
  wake_thread(chosen);
  pthread_mutex_unlock(&chosen->lock);
}
