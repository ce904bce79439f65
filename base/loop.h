// A thread that runs tasks and timers in turn, so that they need no locks.
//
// A stack of services shares one loop. Every stream's tokens pass through that one, so nothing on
// it may block or compute for long.
#pragma once

#include <semaphore.h>

typedef struct loop loop;
typedef struct loop_timer loop_timer;
typedef void loop_task(void *context);

// Starts the thread, with every signal blocked.
loop *loop_create(void);

// From another thread, once all that uses the loop is gone. Runs the tasks that are left.
void loop_destroy(loop *self);

// From any thread, without blocking. The task runs after all that were posted before it.
void loop_post(loop *self, loop_task *task, void *context);

// The same, but only after those of its own tenant. Tenants take turns.
void loop_post_for(loop *self, const char *tenant, loop_task *task, void *context);

// From another thread: runs the task on the loop and waits for it.
void loop_invoke(loop *self, loop_task *task, void *context);

// From another thread: waits for the tasks posted so far, and for those that they post in turn.
void loop_settle(loop *self);

// From another thread: waits for a task to post the semaphore, through any signals.
void await_post(sem_t *posted);

// For libevent's own servers and clients.
struct event_base *loop_event_base(loop *self);

// A timer runs its task once for each start. Only the loop may start or stop it.
loop_timer *loop_timer_create(loop *owner, loop_task *task, void *context);
void loop_timer_destroy(loop_timer *self);
void loop_timer_start(loop_timer *self, double delay_seconds);  // replaces an earlier start
void loop_timer_stop(loop_timer *self);

// From another thread: destroys a timer that may be running.
void loop_timer_dispose(loop *owner, loop_timer *self);
