// The tasks that wait for a loop, in an order that is fair among tenants. Its owner locks it.
//
// Tenants take turns, so one with thousands of streams doesn't hold up another's single call. One
// tenant's tasks keep their order. A task of the tenant "" comes after all that were added before
// it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

typedef struct {
  void (*run)(void *context);
  void *context;
} queued_task;

// Tenants are hashed to lanes. Those that collide share one's turns.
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
