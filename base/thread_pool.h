// Threads for work that would hold up a loop, shared fairly among tenants.
//
// Quick and slow tasks have separate threads, so a quick one never waits for a slow one. Of each
// kind, about as many run at once as there are cores. The next to start comes from the tenant with
// the fewest running. A tenant with none running gets a spare thread, so it never waits for another
// tenant's task. One tenant's tasks of a kind start in the order of posting.
//
// Threads start when they are first needed, with every signal blocked.
#pragma once

typedef struct thread_pool thread_pool;
typedef void pool_task(void *context);

typedef enum {
  TASK_QUICK,  // expected to take a few milliseconds at most
  TASK_SLOW,   // runs at a lower priority than the rest of the process
  TASK_KINDS,
} task_kind;

// `name` is for its threads, and must outlive it: at most 15 bytes.
thread_pool *thread_pool_create(const char *name);

// Runs the tasks that are left, then frees the pool. By now nothing may post to it, not even its
// own tasks. Accepts NULL.
void thread_pool_destroy(thread_pool *self);

// From any thread, without blocking. `tenant` is copied.
void thread_pool_post(thread_pool *self, task_kind kind, const char *tenant, pool_task *task,
                      void *context);
