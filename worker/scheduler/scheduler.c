#include "worker/scheduler/scheduler.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/scheduler/image_planner.h"
#include "worker/scheduler/pace.h"
#include "worker/scheduler/policy.h"
#include "worker/scheduler/sequence.h"
#include "worker/scheduler/step_part.h"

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
  policy policy;
  image_planner images;

  sequence_list waiting;
  sequence_list running;  // in the order in which they started
  ARRAY(int) free_slots;
  step_record *records;  // a ring of `queue_depth`
  int oldest_record;
  bool streams_sat_out;  // The latest step has none.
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
  pace_init(&self->pace, options->gap_seconds,
            capacity->step_tokens - image_reserved_tokens(&capacity->images));
  image_planner_init(&self->images, &capacity->images);
  policy_init(&self->policy, capacity);
  TAILQ_INIT(&self->waiting);
  TAILQ_INIT(&self->running);
  for (int slot = capacity->slots - 1; slot >= 0; slot--) ARRAY_PUSH(&self->free_slots, slot);
  self->records = NEW_ARRAY(step_record, capacity->queue_depth);
  return self;
}

static void forget(scheduler *self, sequence *target) {
  policy_remove(&self->policy, target);
  sequence_destroy(target);
}

void scheduler_destroy(scheduler *self) {
  TAILQ_CONCAT(&self->waiting, &self->running, link);
  for (sequence *each = TAILQ_FIRST(&self->waiting), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    forget(self, each);
  }
  policy_deinit(&self->policy);
  image_planner_deinit(&self->images);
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
  stats.encoded_images = self->images.encoded_images;
  stats.kv_usage = kv_cache_usage(&self->cache);
  stats.prefill_rate = pace_prefill_rate(&self->pace);
  host_tier_stats host = host_tier_get_stats(self->cache.tier);
  stats.host_usage = host.pool.usage;
  stats.host_evicted_pages = host.pool.evicted_pages;
  memcpy(stats.copied_bytes, host.copied_bytes, sizeof stats.copied_bytes);
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (!each->decodes) stats.backlog_tokens += each->length - each->queued;
  }
  return stats;
}

uint64_t scheduler_cache_tokens(const scheduler *self) {
  return kv_cache_tokens(self->capacity);
}

// ---- Moves between the two lists

static void join_waiting(scheduler *self, sequence *target) {
  TAILQ_INSERT_TAIL(&self->waiting, target, link);
  self->stats.waiting++;
  self->stats.backlog_tokens += target->length;
  target->queued = kv_cache_match(&self->cache, &target->table, sequence_cache_limit(target));
  target->computed = target->queued;
}

static void leave_waiting(scheduler *self, sequence *target) {
  TAILQ_REMOVE(&self->waiting, target, link);
  self->stats.waiting--;
  self->stats.backlog_tokens -= target->length;
}

static bool is_in_no_step(const sequence *target) {
  return target->computed == target->queued;
}

static void leave_running(scheduler *self, sequence *target) {
  assert(is_in_no_step(target));
  TAILQ_REMOVE(&self->running, target, link);
  kv_cache_detach(&self->cache, &target->table);
  ARRAY_PUSH(&self->free_slots, target->slot);
  target->slot = NO_SLOT;
}

static void start(scheduler *self, sequence *next) {
  leave_waiting(self, next);
  TAILQ_INSERT_TAIL(&self->running, next, link);
  next->slot = self->free_slots.items[--self->free_slots.count];
  next->decodes = next->slot_has_history = next->slot_has_mask = next->passed_over = false;
  next->slot_bias_count = next->chunk = next->draft_count = 0;
  next->queued = kv_cache_attach(&self->cache, &next->table, sequence_cache_limit(next));
  next->computed = next->queued;
  self->stats.restores += next->table.loaded_pages > 0;
  if (!next->was_queued) next->cached_tokens = next->computed;
  policy_note_start(&self->policy, next);
}

static void preempt(scheduler *self, sequence *victim) {
  leave_running(self, victim);
  join_waiting(self, victim);
  victim->yielding = false;
  self->stats.preemptions++;
}

// Once no step under way has it, a sequence that has ended goes, and one that yields is preempted.
static void release_if_due(scheduler *self, sequence *target) {
  if (!is_in_no_step(target)) return;
  if (!target->owner) {
    leave_running(self, target);
    forget(self, target);
  } else if (target->yielding) {
    preempt(self, target);
  }
}

sequence *scheduler_add(scheduler *self, const sequence_request *request) {
  assert(request->prompt.length > 0);
  assert(request->prompt.length + request->max_tokens <= self->capacity->context);
  sequence *added = sequence_create(request, self->capacity);
  added->table.user = host_tier_user(self->cache.tier, request->tenant);
  policy_add(&self->policy, added, request);
  join_waiting(self, added);
  return added;
}

void scheduler_cancel(scheduler *self, sequence *target) {
  if (target->slot == NO_SLOT) {
    leave_waiting(self, target);
    forget(self, target);
  } else {
    target->owner = NULL;
    release_if_due(self, target);
  }
}

void scheduler_pause(sequence *target, bool paused) {
  target->paused = paused;
}

// ---- The host tier

int scheduler_take_copies(scheduler *self, const copy_batch **batches) {
  return host_tier_take_copies(self->cache.tier, batches);
}

void scheduler_note_copies(scheduler *self, const copy_progress *progress, double now) {
  host_tier_note_progress(self->cache.tier, progress, now);
  sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    page_table *table = &each->table;
    table->is_loading = table->is_loading && !host_tier_is_ready(self->cache.tier, &table->user);
  }
}

// ---- Images

int scheduler_take_pixel_requests(scheduler *self, const pixel_request **requests) {
  int count = (int)self->images.requests.count;
  *requests = self->images.requests.items;
  self->images.requests.count = 0;
  return count;
}

void scheduler_give_pixels(scheduler *self, const image_key *key, uint8_t *pixels) {
  image_planner_give_pixels(&self->images, key, pixels);
}

static void keep_images(scheduler *self) {
  if (!self->capacity->images.token_limit) return;
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    image_planner_keep(&self->images, each, self->pace.step_tokens);
  }
  image_planner_drop_unkept(&self->images);
}

// ---- Masks

bool scheduler_needs_mask(const sequence *target) {
  return target->mask_pending && !is_in_no_step(target) && !target->drops_sample;
}

int scheduler_give_mask(sequence *target, bool was_late) {
  target->mask_pending = false;
  target->mask_was_late = was_late;
  return target->slot;
}

int scheduler_drop_sample(sequence *target) {
  assert(scheduler_needs_mask(target) && sequence_samples_under_way(target) == 1);
  target->drops_sample = target->mask_was_late = true;
  return target->slot;
}

// ---- Making room

// A running sequence that is paused and in no step, or NULL.
static sequence *find_paused(const scheduler *self) {
  sequence *each;
  TAILQ_FOREACH_REVERSE(each, &self->running, sequence_list, link) {
    if (each->paused && is_in_no_step(each)) return each;
  }
  return NULL;
}

// What a waiting sequence lacks in order to start. The pages that running prompts have yet to fill
// are reserved, and one more for each running sequence, so that a newcomer is not preempted at
// once.
static shortage find_shortage(const scheduler *self, sequence *next) {
  if (self->free_slots.count == 0) return LACKS_SLOT;
  page_counts kept = {0};
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (each->owner && each->queued + 1 < each->length) {
      kv_cache_count_needed(&self->cache, &each->table, each->length, &kept);
    }
  }
  int running = self->capacity->slots - self->free_slots.count;
  for (int pool = 0; pool < self->capacity->pool_count; pool++) kept.pages[pool] += running;
  int limit = sequence_cache_limit(next);
  bool fits = kv_cache_has_room(&self->cache, &next->table, limit, next->length, kept);
  return fits ? LACKS_NOTHING : LACKS_PAGES;
}

static bool any_yields(const scheduler *self) {
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (each->yielding) return true;
  }
  return false;
}

// Preempts sequences for `next`, and returns what it still lacks. A victim that is in a step frees
// nothing until that has ended, and no other is chosen meanwhile.
static shortage make_room(scheduler *self, sequence *next) {
  shortage lacking;
  while ((lacking = find_shortage(self, next)) != LACKS_NOTHING) {
    sequence *victim = find_paused(self);
    if (!victim && !any_yields(self)) victim = policy_victim_for(&self->policy, next, lacking);
    if (!victim) break;
    victim->yielding = true;
    victim->chunk = 0;
    release_if_due(self, victim);
    policy_note_preemption(&self->policy);
  }
  return lacking;
}

// ---- Planning

// The most positions that it has once its chunk has run.
static int furthest_end(const sequence *target) {
  return target->queued + target->slack + target->chunk;
}

static bool extend(scheduler *self, sequence *target) {
  const runner_capacity *capacity = self->capacity;
  int end = furthest_end(target) + draft_reach(capacity, capacity->draft_limit);
  return kv_cache_extend(&self->cache, &target->table, MIN(end, capacity->context));
}

// How many drafts are worth verifying, for the sequences whose chunks sample.
static int count_worthwhile_drafts(const scheduler *self) {
  if (!self->capacity->draft_limit) return 0;
  draft_forecast forecast = {0};
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (!sequence_samples(each)) continue;
    draft_forecast_add(
        &forecast, sequence_draft_record(each, self->capacity, sequence_samples_under_way(each)));
  }
  return best_draft_count(&forecast, self->capacity);
}

// Marks each stream that can join the step with a chunk of 1. Returns the rows that each is to
// have, which is the same for all: 1, plus the drafts to verify.
static int count_rows(scheduler *self, bool *has_prompts) {
  int streams = 0, rows = DECODE_ROW_LIMIT, most_drafts = 0;
  sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    *has_prompts |= sequence_prompt_tokens_ready(each) > 0;
    each->passed_over = false;
    int row_limit = sequence_row_limit(each, self->capacity);
    each->chunk = row_limit > 0;
    if (!each->chunk) continue;
    streams++;
    rows = MIN(rows, row_limit);
    int drafts = sequence_samples_under_way(each) ? each->queued_draft_count : each->draft_count;
    most_drafts = MAX(most_drafts, drafts);
  }
  if (!most_drafts) return 1;
  int room = self->pace.step_tokens / (*has_prompts ? 2 : 1) / streams;
  int drafts = count_worthwhile_drafts(self);
  return MIN(MIN(rows, MAX(room, 1)), 1 + MIN(most_drafts, drafts));
}

// Gives each stream its rows and pages for them. Returns false if pages run out.
static bool add_streams(scheduler *self, step_work *streams, bool *has_prompts) {
  int rows = count_rows(self, has_prompts);
  sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (!each->chunk) continue;
    each->chunk = rows;
    step_work_add(streams, ROWS_DECODE, each->queued, rows);
    if (!extend(self, each)) return false;
  }
  return true;
}

static int size_prompt_chunk(scheduler *self, sequence *next, prompt_budget *budget) {
  if (next->table.prompt.media_count && self->capacity->images.token_limit) {
    return image_planner_spend(&self->images, &self->pace, budget, next);
  }
  return pace_spend(&self->pace, budget, next->queued, sequence_prompt_tokens_ready(next));
}

// Spends the budget on the prompts that the policy picks. Returns false if a running one ran out of
// pages, which streams can cause as they grow.
static bool add_prompts(scheduler *self, prompt_budget budget) {
  bool had_pages = true;
  const sequence *finisher = NULL;  // the first whose prompt ends in this step
  bool is_matched = false;
  policy_begin_step(&self->policy);
  keep_images(self);
  for (sequence *next;
       budget.tokens && (next = policy_next(&self->policy, (int)self->free_slots.count));) {
    // Once a prompt ends in this step, other tenants' prompts may not hold its first token up much.
    if (finisher && !is_matched && next->tenant != finisher->tenant) {
      pace_match_spent(&self->pace, &budget);
      is_matched = true;
    }
    shortage lacking = next->slot == NO_SLOT ? make_room(self, next) : LACKS_NOTHING;
    if (lacking != LACKS_NOTHING) {
      policy_pass_over(&self->policy, next, lacking);
      continue;
    }
    if (next->slot == NO_SLOT) start(self, next);
    if (next->table.is_loading) {
      policy_pass_over(&self->policy, next, LACKS_NOTHING);
      continue;
    }
    prompt_budget left = budget;
    next->chunk = size_prompt_chunk(self, next, &left);
    if (extend(self, next)) {
      policy_charge(&self->policy, next, left.spent_seconds - budget.spent_seconds);
      budget = left;
      if (!finisher && sequence_samples(next)) finisher = next;
      if (!next->chunk) policy_pass_over(&self->policy, next, LACKS_NOTHING);
    } else {
      next->chunk = 0;
      policy_pass_over(&self->policy, next, LACKS_PAGES);
      had_pages = false;
    }
  }
  return had_pages;
}

static bool has_work(const scheduler *self) {
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (each->chunk) return true;
  }
  return self->images.encodings.count > 0;
}

// Where one tenant's streams make steps long, another tenant's lone prompt ends in a step without
// them. They never sit out two steps in a row.
static void hurry_outnumbered_prompt(scheduler *self, const step_work *streams) {
  if (self->streams_sat_out || !pace_dwarfs_short_chat(&self->pace, streams)) return;
  sequence *each;
  bool found = false;
  TAILQ_FOREACH(each, &self->running, link) {
    found |= !each->decodes && sequence_samples(each) && policy_is_outnumbered(&self->policy, each);
  }
  if (!found) return;
  TAILQ_FOREACH(each, &self->running, link) {
    if (each->decodes) each->chunk = 0;
  }
}

// Sizes every chunk. Returns false if there can be no step for lack of pages.
static bool size_chunks(scheduler *self) {
  step_work streams = {0};
  bool has_prompts = self->stats.waiting > 0;
  if (!add_streams(self, &streams, &has_prompts)) return false;
  if (!has_prompts) return true;
  bool had_pages = add_prompts(self, pace_budget(&self->pace, &streams));
  hurry_outnumbered_prompt(self, &streams);
  return had_pages || has_work(self);
}

// Lists the uploads that the slot needs before its next sample: history, biases and mask.
static void prepare_slot(scheduler *self, sequence *target) {
  const sampling_rules *rules = &target->rules;
  if (!target->slot_has_history && sampling_has_penalties(&rules->sampling)) {
    ARRAY_PUSH(&self->histories, (slot_history){target->slot, target->tokens, target->length,
                                                target->generated_from});
  }
  int bias_count = sequence_bias_count(target);
  slot_table table = {target->slot, rules->biases,
                      bias_count == target->slot_bias_count ? 0 : bias_count,
                      target->slot_has_mask ? NULL : rules->mask};
  if (table.bias_count || table.mask) ARRAY_PUSH(&self->tables, table);
  target->slot_has_history = target->slot_has_mask = true;
  target->slot_bias_count = bias_count;
}

static step_record *record_at(const scheduler *self, int after_oldest) {
  return &self->records[(self->oldest_record + after_oldest) % self->capacity->queue_depth];
}

// How many drafts the drafter makes for each stream at the end of this step.
static int count_new_drafts(const scheduler *self) {
  const runner_capacity *capacity = self->capacity;
  const sequence *each, *first = NULL;
  int sequences = 0, room = capacity->context;
  TAILQ_FOREACH(each, &self->running, link) {
    if (!each->chunk) continue;
    sequences++;
    room = MIN(room, capacity->context - furthest_end(each));
    if (!first && sequence_samples(each)) first = each;
  }
  if (!first || (capacity->draft_sequences && sequences > capacity->draft_sequences)) return 0;
  int generated = first->queued + first->chunk - first->generated_from;
  draft_record record = sequence_draft_record(first, capacity, sequence_samples_under_way(first));
  int count = drafts_to_make(capacity, count_worthwhile_drafts(self), record, generated);
  while (draft_reach(capacity, count) > room) count--;
  return count;
}

static void queue_chunk(scheduler *self, sequence *target, int draft_count, step_record *record) {
  if (!target->was_queued) ARRAY_PUSH(&self->started, target->owner);
  target->was_queued = true;
  bool samples = sequence_samples(target);
  if (samples) prepare_slot(self, target);
  target->queued_draft_count = samples ? draft_count : 0;
  step_sequence row = sequence_queue_chunk(target);
  kv_cache_queue(&self->cache, &target->table, &row);
  ARRAY_PUSH(&self->rows, row);
  ARRAY_PUSH(&record->parts, (step_part){target, row.kind, row.token_count, row.output_count,
                                         1 + row.top_count, target->queued_draft_count});
  step_work_add(&record->work, row.kind, row.position, row.token_count);
}

static const step_plan *queue_chunks(scheduler *self) {
  int draft_count = count_new_drafts(self);
  step_record *record = record_at(self, self->stats.steps_under_way);
  self->histories.count = self->tables.count = self->started.count = 0;
  record->parts.count = self->rows.count = 0;
  record->work = self->images.work;
  copy_marks awaits = {0};
  sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (!each->chunk) continue;
    queue_chunk(self, each, draft_count, record);
    copy_marks_raise(&awaits, each->table.user.awaits);
  }
  if (!self->rows.count && !self->images.encodings.count) return NULL;
  self->stats.steps_under_way++;
  self->streams_sat_out = !record->work.amounts[WORK_STREAMS];
  self->plan = (step_plan){
      .history_count = self->histories.count,
      .histories = self->histories.items,
      .table_count = self->tables.count,
      .tables = self->tables.items,
      .step = {self->rows.count, self->rows.items, draft_count, awaits,
               (int)self->images.encodings.count, self->images.encodings.items},
      .started_count = self->started.count,
      .started = self->started.items,
  };
  return &self->plan;
}

// Whether to hold back the next step for the sake of a request that may arrive. If steps are queued
// ahead, a newcomer waits for a whole queue of them, its own included. With no slot free it waits
// for one more, as the stream that it preempts must first leave them.
static bool must_end_before_next(const scheduler *self, const step_work *latest) {
  int step_count = self->capacity->queue_depth + (self->free_slots.count == 0);
  return pace_runs_alone(&self->pace, latest) ||
         (self->policy.is_shared && pace_delays_short_chat(&self->pace, latest, step_count));
}

// Submitting a step makes the one before it sample. So no mask that this one needs may depend on a
// token that is still on the device.
static bool may_queue_step(const scheduler *self) {
  int under_way = self->stats.steps_under_way;
  if (under_way == self->capacity->queue_depth) return false;
  if (under_way && must_end_before_next(self, &record_at(self, under_way - 1)->work)) return false;
  const sequence *each;
  TAILQ_FOREACH(each, &self->running, link) {
    if (sequence_awaits_mask(each)) return false;
  }
  return true;
}

const step_plan *scheduler_plan(scheduler *self) {
  if (!may_queue_step(self)) return NULL;
  image_planner_begin_step(&self->images);
  while (!size_chunks(self)) {
    // The steps under way may free pages, and until they end no sequence can give up its own.
    if (self->stats.steps_under_way > 0) return NULL;
    sequence *victim = find_paused(self);
    if (!victim) victim = policy_victim_of_growth(&self->policy);
    assert(victim);  // one alone always fits
    preempt(self, victim);
  }
  return queue_chunks(self);
}

// ---- The end of a step

static void report_part(scheduler *self, const step_part *part, const step_output *outputs,
                        int count) {
  sequence *seq = part->seq;
  sequence_report report = step_part_report(part, outputs, count, &self->options, self->capacity);
  if (seq->generates && count) {
    self->stats.stream_steps += part->kind == ROWS_DECODE;
    self->stats.committed_rows += part->kind == ROWS_DECODE ? count : 0;
    self->stats.verified_drafts += part->output_count - 1;
    self->stats.accepted_drafts += MAX(report.output_count - 1, 0);
  }
  if (report.outcome != OUTCOME_FAILED) {
    // The device may have committed drafts past the sequence's end.
    kv_cache_advance(&self->cache, &seq->table, MIN(seq->computed, seq->length));
  }
  if (report.output_count || report.outcome != OUTCOME_RUNNING) ARRAY_PUSH(&self->reports, report);
  if (report.outcome != OUTCOME_RUNNING) seq->owner = NULL;
}

int scheduler_complete(scheduler *self, const step_output *outputs, double seconds,
                       const sequence_report **reports) {
  assert(self->stats.steps_under_way > 0);
  const step_record *record = record_at(self, 0);
  self->oldest_record = (self->oldest_record + 1) % self->capacity->queue_depth;
  self->stats.steps_under_way--;
  self->reports.count = 0;
  pace_learn(&self->pace, &record->work, seconds);
  for (size_t i = 0; i < record->parts.count; i++) {
    const step_part *part = &record->parts.items[i];
    int count = step_part_commit(part, outputs);
    if (part->seq->owner) report_part(self, part, outputs, count);
    release_if_due(self, part->seq);
    outputs += part->output_count * part->output_stride + part->draft_count;
  }
  *reports = self->reports.items;
  return self->reports.count;
}
