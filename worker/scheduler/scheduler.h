// Decides what each step computes. A pure state machine: no clock, thread or device.
//
// Requests start in the order of their arrival, when there is a slot and pages for their prompt.
// Each step takes one token from every stream, then as much of the oldest prompts as there is time
// for (pace.h). When pages run out, the newest sequence gives up its own and waits at the head of
// the queue; it later resumes from what is still cached. A paused sequence is the first to give
// way.
//
// A step is planned before those ahead of it have ended. Pages and slots are published or reused
// only once every step that touches them has.
#pragma once

#include "model/state/kv_plan.h"

typedef struct scheduler scheduler;
typedef struct sequence sequence;

// The caller has checked that the tokens exist, and fit the context with `max_tokens` more.
typedef struct {
  void *owner;         // not NULL; comes back in its reports
  const char *tenant;  // only equal tenants share cached pages
  const int32_t *tokens;
  int token_count;
  int generated_count;  // of those, the last so many, which an earlier call generated
  int score_from;       // without `max_tokens`, the position of the first token to score; 0: none
  int max_tokens;       // 0: it only computes its tokens
  sampling sampling;
  bool ignore_eos;
  bool ignores_logprobs;
  int top_count;  // as in a step
  // Both are optional, and are read whenever it takes a slot. On each report, the owner brings the
  // mask up to date, both here and in that slot.
  const token_bias *biases;
  int bias_count;
  const uint32_t *mask;
} sequence_request;

typedef enum {
  OUTCOME_RUNNING,
  OUTCOME_LENGTH,  // it has done all that was asked
  OUTCOME_END_TOKEN,
  OUTCOME_FAILED,  // a logit was not finite
} sequence_outcome;

// What a step gave one sequence. With any outcome but RUNNING, the sequence is gone.
typedef struct {
  void *owner;
  int slot;
  const step_output *outputs;  // its next scores, or its next token, each with its `top_count`
  int output_count;
  int cached_tokens;
  sequence_outcome outcome;
} sequence_report;

// The arguments of a `runner_set_history`.
typedef struct {
  int slot;
  const int32_t *tokens;
  int count;
  int generated_from;
} slot_history;

// The arguments of a `runner_set_biases` and of a `runner_set_mask`. Either may be absent.
typedef struct {
  int slot;
  const token_bias *biases;
  int bias_count;
  const uint32_t *mask;
} slot_table;

typedef struct {
  int history_count;
  const slot_history *histories;  // to be set before the step runs
  int table_count;
  const slot_table *tables;  // likewise
  step step;
  int started_count;
  void *const *started;  // the owners of the sequences whose first step this is
} step_plan;

typedef struct {
  int waiting;
  int running;  // sequences that hold a slot
  int steps_under_way;
  uint64_t backlog_tokens;  // of prompts, that no step has had yet
  double kv_usage;
  uint64_t preemptions;
} scheduler_stats;

typedef struct {
  const int32_t *end_tokens;  // must outlive the scheduler
  int end_token_count;
  double gap_seconds;  // the time that prompts may stretch a step with streams to; 0: any
} scheduler_options;

scheduler *scheduler_create(const runner_capacity *capacity, const scheduler_options *options);
void scheduler_destroy(scheduler *self);

// Copies what it needs of the request.
sequence *scheduler_add(scheduler *self, const sequence_request *request);

// The sequence gets no more reports. Its pages are free once its steps under way have ended.
void scheduler_cancel(scheduler *self, sequence *target);

// A paused sequence joins no new step. Those under way still report.
void scheduler_pause(sequence *target, bool paused);

// The next step, valid until the next call of any function here. NULL if there is nothing to do
// until a step ends or a sequence changes.
const step_plan *scheduler_plan(scheduler *self);

// The oldest step has ended with these outputs, after `seconds` on the device. Returns the number
// of reports, which point into `outputs` and last until the next step ends.
int scheduler_complete(scheduler *self, const step_output *outputs, double seconds,
                       const sequence_report **reports);

scheduler_stats scheduler_get_stats(const scheduler *self);
