#include "base/task_queue.h"

#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

typedef struct task_entry {
  queued_task task;
  uint64_t number;
  STAILQ_ENTRY(task_entry) link;
} task_entry;

void task_queue_init(task_queue *self) {
  *self = (task_queue){0};
  TAILQ_INIT(&self->turns);
  for (int i = 0; i < TASK_LANES; i++) STAILQ_INIT(&self->lanes[i].entries);
}

void task_queue_add(task_queue *self, const char *tenant, queued_task task) {
  size_t index = *tenant ? 1 + XXH3_64bits(tenant, strlen(tenant)) % (TASK_LANES - 1) : 0;
  task_lane *lane = &self->lanes[index];
  if (STAILQ_EMPTY(&lane->entries)) TAILQ_INSERT_TAIL(&self->turns, lane, link);
  task_entry *entry = duplicate(&(task_entry){task, .number = self->added++}, sizeof *entry);
  STAILQ_INSERT_TAIL(&lane->entries, entry, link);
  self->count++;
}

static task_lane *lane_of_oldest(const task_queue *self) {
  task_lane *oldest = TAILQ_FIRST(&self->turns), *each;
  TAILQ_FOREACH(each, &self->turns, link) {
    if (STAILQ_FIRST(&each->entries)->number < STAILQ_FIRST(&oldest->entries)->number)
      oldest = each;
  }
  return oldest;
}

static void end_turn(task_queue *self, task_lane *lane) {
  TAILQ_REMOVE(&self->turns, lane, link);
  if (!STAILQ_EMPTY(&lane->entries)) TAILQ_INSERT_TAIL(&self->turns, lane, link);
}

// A task of "" may not pass older ones, so its lane's turn goes to the oldest task of any lane.
bool task_queue_take(task_queue *self, queued_task *out) {
  task_lane *turn = TAILQ_FIRST(&self->turns);
  if (!turn) return false;
  task_lane *lane = turn == self->lanes ? lane_of_oldest(self) : turn;
  task_entry *entry = STAILQ_FIRST(&lane->entries);
  STAILQ_REMOVE_HEAD(&lane->entries, link);
  if (lane != turn) end_turn(self, lane);
  end_turn(self, turn);
  self->count--;
  *out = entry->task;
  free(entry);
  return true;
}
