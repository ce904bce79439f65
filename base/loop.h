// An event loop: a thread that runs tasks, timers and socket callbacks one at a time, so that they
// need no locks.
//
// A server's ports and services (rpc/call.h) all share one, which other comments call "the loop".
// Every stream's tokens pass through it, so nothing on it may block or compute for long.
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

// Like `loop_post`, but ordered only among the tasks of one tenant. Tenants are served round-robin.
void loop_post_for(loop *self, const char *tenant, loop_task *task, void *context);

// From another thread: runs the task on the loop and waits for it.
void loop_invoke(loop *self, loop_task *task, void *context);

// From another thread: waits for the tasks posted so far, and for those that they post in turn.
void loop_settle(loop *self);

// From another thread: `sem_wait`, retried if a signal interrupts it.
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
