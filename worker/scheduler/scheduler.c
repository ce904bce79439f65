#include "worker/scheduler/scheduler.h"

#include <assert.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/scheduler/pace.h"
#include "worker/scheduler/sequence.h"

// A sequence's part in a step under way.
typedef struct {
  sequence *seq;
  int token_count;
  int output_count;
  int output_stride;  // each is followed by the likeliest tokens
} step_part;

typedef struct {
  ARRAY(step_part) parts;
  step_work work;
} step_record;

typedef TAILQ_HEAD(sequence_list, sequence) sequence_list;

struct scheduler {
  kv_cache cache;
  const runner_capacity *capacity;
  scheduler_options options;
  pace pace;

  sequence_list waiting;  // in the order in which they will start
  sequence_list running;  // oldest first
  ARRAY(int) free_slots;
  step_record *records;  // a ring of `queue_depth`
  int oldest_record;
  scheduler_stats stats;

  step_plan plan;
  ARRAY(step_sequence) rows;
  ARRAY(slot_history) histories;
  ARRAY(slot_table) tables;
  ARRAY(void *) started;
  ARRAY(sequence_report) reports;
};

scheduler *scheduler_create(const runner_capacity *capacity, const scheduler_options *options) {
  scheduler *self = NEW(scheduler);
  kv_cache_init(&self->cache, capacity);
  self->capacity = &self->cache.capacity;
  self->options = *options;
  pace_init(&self->pace, options->gap_seconds);
  TAILQ_INIT(&self->waiting);
  TAILQ_INIT(&self->running);
  for (int slot = capacity->slots - 1; slot >= 0; slot--) ARRAY_PUSH(&self->free_slots, slot);
  self->records = NEW_ARRAY(step_record, capacity->queue_depth);
  return self;
}

void scheduler_destroy(scheduler *self) {
  TAILQ_CONCAT(&self->waiting, &self->running, link);
  for (sequence *each = TAILQ_FIRST(&self->waiting), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    sequence_destroy(each);
  }
  for (int i = 0; i < self->capacity->queue_depth; i++) free(self->records[i].parts.items);
  kv_cache_deinit(&self->cache);
  free(self->records);
  free(self->free_slots.items);
  free(self->rows.items);
  free(self->histories.items);
  free(self->tables.items);
  free(self->started.items);
  free(self->reports.items);
  free(self);
}

scheduler_stats scheduler_get_stats(const scheduler *self) {
  scheduler_stats stats = self->stats;
  stats.running = self->capacity->slots - self->free_slots.count;
  stats.kv_usage = kv_cache_usage(&self->cache);
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    stats.backlog_tokens += MAX(each->length - each->queued, 0);
  }
  return stats;
}

// ---- Moves between the two lists

static void leave_waiting(scheduler *self, sequence *target) {
  TAILQ_REMOVE(&self->waiting, target, link);
  self->stats.waiting--;
  self->stats.backlog_tokens -= target->length;
}

static void leave_running(scheduler *self, sequence *target) {
  assert(target->computed == target->queued);
  TAILQ_REMOVE(&self->running, target, link);
  kv_cache_detach(&self->cache, &target->table);
  ARRAY_PUSH(&self->free_slots, target->slot);
  target->slot = NO_SLOT;
}

static void start(scheduler *self, sequence *next) {
  leave_waiting(self, next);
  TAILQ_INSERT_TAIL(&self->running, next, link);
  next->slot = self->free_slots.items[--self->free_slots.count];
  next->queued = kv_cache_attach(&self->cache, &next->table, sequence_cache_limit(next));
  next->computed = next->queued;
  if (next->cached_tokens < 0) {
    next->cached_tokens = next->computed;
    ARRAY_PUSH(&self->started, next->owner);
  }
  if (next->generates && sampling_has_penalties(&next->sampling)) {
    ARRAY_PUSH(&self->histories,
               (slot_history){next->slot, next->tokens, next->length, next->generated_from});
  }
  if (next->bias_count || next->mask) {
    ARRAY_PUSH(&self->tables, (slot_table){next->slot, next->biases, next->bias_count, next->mask});
  }
}

static void preempt(scheduler *self, sequence *victim) {
  leave_running(self, victim);
  TAILQ_INSERT_HEAD(&self->waiting, victim, link);
  self->stats.waiting++;
  self->stats.backlog_tokens += victim->length;
  self->stats.preemptions++;
}

static void retire_if_done(scheduler *self, sequence *target) {
  if (target->owner || target->computed < target->queued) return;
  leave_running(self, target);
  sequence_destroy(target);
}

sequence *scheduler_add(scheduler *self, const sequence_request *request) {
  assert(request->token_count > 0);
  assert(request->token_count + request->max_tokens <= self->capacity->context);
  sequence *added = sequence_create(request);
  TAILQ_INSERT_TAIL(&self->waiting, added, link);
  self->stats.waiting++;
  self->stats.backlog_tokens += added->length;
  return added;
}

void scheduler_cancel(scheduler *self, sequence *target) {
  if (target->slot == NO_SLOT) {
    leave_waiting(self, target);
    sequence_destroy(target);
  } else {
    target->owner = NULL;
    retire_if_done(self, target);
  }
}

void scheduler_pause(sequence *target, bool paused) {
  target->paused = paused;
}

// ---- Planning

// A running sequence that is paused and in no step, or NULL.
static sequence *find_stalled(const scheduler *self) {
  sequence *each;
  TAILQ_FOREACH_REVERSE(each, &self->running, sequence_list, link) {
    if (each->paused && each->computed == each->queued) return each;
  }
  return NULL;
}

static prompt_budget budget_for_prompts(const scheduler *self) {
  step_work streams = {0};
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (sequence_tokens_ready(each) == 1) step_work_add(&streams, each->queued, 1);
  }
  return pace_budget(&self->pace, &streams, self->capacity->step_tokens);
}

// Sizes each running sequence's chunk and finds pages for it. Returns false if they run out.
static bool size_chunks(scheduler *self, prompt_budget *budget) {
  *budget = budget_for_prompts(self);
  sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    each->chunk = sequence_tokens_ready(each);
    if (each->chunk > 1) each->chunk = pace_spend(&self->pace, budget, each->queued, each->chunk);
    if (!kv_cache_extend(&self->cache, &each->table, each->queued + each->chunk)) return false;
  }
  return true;
}

// Leaves a page for each running sequence, so that a newcomer is not preempted at once.
static bool can_start(const scheduler *self, const sequence *next) {
  int running = self->capacity->slots - self->free_slots.count;
  return self->free_slots.count > 0 && kv_cache_has_room(&self->cache, next->length, running);
}

static bool make_room(scheduler *self, const sequence *next) {
  while (!can_start(self, next)) {
    sequence *stalled = find_stalled(self);
    if (!stalled) return false;
    preempt(self, stalled);
  }
  return true;
}

// With budget left, every earlier prompt has all its pages, so none is promised twice.
static void start_waiting(scheduler *self, prompt_budget budget) {
  for (sequence *next = TAILQ_FIRST(&self->waiting), *after; next && budget.tokens; next = after) {
    after = TAILQ_NEXT(next, link);
    if (next->paused) continue;
    if (!make_room(self, next)) return;
    start(self, next);
    next->chunk = pace_spend(&self->pace, &budget, next->queued, sequence_tokens_ready(next));
    bool extended = kv_cache_extend(&self->cache, &next->table, next->queued + next->chunk);
    assert(extended);
  }
}

static const step_plan *queue_chunks(scheduler *self) {
  int turn = (self->oldest_record + self->stats.steps_under_way) % self->capacity->queue_depth;
  step_record *record = &self->records[turn];
  record->parts.count = self->rows.count = 0;
  record->work = (step_work){0};
  sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (each->chunk == 0) continue;
    step_sequence row = sequence_queue_chunk(each);
    ARRAY_PUSH(&self->rows, row);
    ARRAY_PUSH(&record->parts,
               (step_part){each, row.token_count, row.output_count, 1 + row.top_count});
    step_work_add(&record->work, row.position, row.token_count);
  }
  if (self->rows.count == 0) return NULL;
  self->stats.steps_under_way++;
  self->plan = (step_plan){
      .history_count = self->histories.count,
      .histories = self->histories.items,
      .table_count = self->tables.count,
      .tables = self->tables.items,
      .step = {self->rows.count, self->rows.items},
      .started_count = self->started.count,
      .started = self->started.items,
  };
  return &self->plan;
}

// Submitting a step makes the one before it draw.
static bool awaits_mask(const scheduler *self) {
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (sequence_awaits_mask(each)) return true;
  }
  return false;
}

const step_plan *scheduler_plan(scheduler *self) {
  if (self->stats.steps_under_way == self->capacity->queue_depth || awaits_mask(self)) return NULL;
  self->histories.count = self->tables.count = self->started.count = 0;
  prompt_budget budget;
  while (!size_chunks(self, &budget)) {
    // The steps under way may free pages, and until they end no sequence can give up its own.
    if (self->stats.steps_under_way > 0) return NULL;
    sequence *stalled = find_stalled(self), *newest = TAILQ_LAST(&self->running, sequence_list);
    assert(newest && newest != TAILQ_FIRST(&self->running));  // one alone always fits
    preempt(self, stalled ? stalled : newest);
  }
  start_waiting(self, budget);
  return queue_chunks(self);
}

// ---- The end of a step

static bool is_end_token(const scheduler *self, int32_t token) {
  for (int i = 0; i < self->options.end_token_count; i++) {
    if (self->options.end_tokens[i] == token) return true;
  }
  return false;
}

static sequence_outcome accept_outputs(scheduler *self, sequence *seq, const step_output *outputs,
                                       int count) {
  for (int i = 0; i < count; i++) {
    if (outputs[i * (1 + seq->top_count)].token == TOKEN_FAILED) return OUTCOME_FAILED;
  }
  kv_cache_advance(&self->cache, &seq->table, seq->computed);
  if (!seq->generates) {
    seq->next_scored += count;
  } else if (count > 0) {
    seq->tokens[seq->length++] = outputs->token;
    if (!seq->ignore_eos && is_end_token(self, outputs->token)) return OUTCOME_END_TOKEN;
  }
  return seq->computed == seq->end ? OUTCOME_LENGTH : OUTCOME_RUNNING;
}

static void complete_part(scheduler *self, const step_part *part, const step_output *outputs) {
  sequence *seq = part->seq;
  seq->computed += part->token_count;
  if (seq->owner) {
    sequence_outcome outcome = accept_outputs(self, seq, outputs, part->output_count);
    int count = outcome == OUTCOME_FAILED ? 0 : part->output_count;
    if (count > 0 || outcome != OUTCOME_RUNNING) {
      ARRAY_PUSH(&self->reports, (sequence_report){seq->owner, seq->slot, outputs, count,
                                                   seq->cached_tokens, outcome});
    }
    if (outcome != OUTCOME_RUNNING) seq->owner = NULL;
  }
  retire_if_done(self, seq);
}

int scheduler_complete(scheduler *self, const step_output *outputs, double seconds,
                       const sequence_report **reports) {
  assert(self->stats.steps_under_way > 0);
  const step_record *record = &self->records[self->oldest_record];
  self->oldest_record = (self->oldest_record + 1) % self->capacity->queue_depth;
  self->stats.steps_under_way--;
  self->reports.count = 0;
  pace_learn(&self->pace, &record->work, seconds);
  for (size_t i = 0; i < record->parts.count; i++) {
    const step_part *part = &record->parts.items[i];
    complete_part(self, part, outputs);
    outputs += part->output_count * part->output_stride;
  }
  *reports = self->reports.items;
  return self->reports.count;
}
