// A loop's queue of tasks, which is fair among tenants. It has no lock of its own.
//
// Tenants are served round-robin, so one with thousands of streams doesn't hold up another's single
// call. One tenant's tasks keep their order. A task with no tenant ("") runs only after every task
// that was added before it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

typedef struct {
  void (*run)(void *context);
  void *context;
} queued_task;

// Each tenant is hashed to a lane, and the lanes take turns. Tenants that collide share a lane.
enum { TASK_LANES = 256 };

typedef struct task_lane {
  STAILQ_HEAD(, task_entry) entries;
  TAILQ_ENTRY(task_lane) link;
} task_lane;

typedef struct {
  task_lane lanes[TASK_LANES];    // the first is for ""
  TAILQ_HEAD(, task_lane) turns;  // the lanes that have tasks
  uint64_t added;
  size_t count;
} task_queue;

// It holds no memory while it is empty.
void task_queue_init(task_queue *self);

void task_queue_add(task_queue *self, const char *tenant, queued_task task);

// Returns false if it is empty.
bool task_queue_take(task_queue *self, queued_task *out);
