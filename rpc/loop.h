// The thread on which calls, services and timers run, so that they need no locks.
//
// Nothing on it may block or compute for long: every stream's tokens pass through it.
#pragma once

typedef struct loop loop;
typedef struct timer timer;
typedef void loop_task(void *context);

// Starts the thread, with every signal blocked.
loop *loop_create(void);

// From another thread, once all that uses the loop is gone. Runs the tasks that are left.
void loop_destroy(loop *self);

// From any thread, without blocking. Tasks run in the order in which they were posted.
void loop_post(loop *self, loop_task *task, void *context);

// From another thread: runs the task on the loop and waits for it.
void loop_invoke(loop *self, loop_task *task, void *context);

// From another thread: waits for the tasks posted so far, and for those that they post in turn.
void loop_settle(loop *self);

// A timer runs its task once for each start. Only the loop may start or stop it.
timer *timer_create(loop *owner, loop_task *task, void *context);
void timer_destroy(timer *self);
void timer_start(timer *self, double delay_seconds);  // replaces an earlier start
void timer_stop(timer *self);
