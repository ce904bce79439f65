// Decides what each step computes. A pure state machine: no clock, thread or device.
//
// Each step takes one token from every stream, with the drafts that are worth verifying
// (draft_count.h), then as much of the prompts as there is time for (pace.h), in a fair order
// (policy.h). A request starts when its prompt's turn comes, if there is a slot and pages for the
// whole prompt. A preempted sequence gives up both and waits again; it later resumes from what is
// still cached, on the device or in host memory. A paused sequence, whose client is not reading, is
// the first to be preempted.
//
// A step is planned before those ahead of it have ended. Pages and slots are published or reused
// only once every step that touches them has.
#pragma once

#include "model/state/kv_plan.h"
#include "session/prompt.h"
#include "worker/cache/image_cache.h"

enum { NO_SLOT = -1 };

typedef struct scheduler scheduler;
typedef struct sequence sequence;

// How a request's tokens are sampled. The arrays are borrowed until it ends.
typedef struct {
  sampling sampling;
  bool ignores_logprobs;
  bool ignore_eos;
  const int32_t *stop_tokens;  // These end it even with `ignore_eos`.
  int stop_token_count;
  // The first `bias_count` always apply. The next `early_bias_count` apply only until it has
  // generated `min_tokens`.
  const token_bias *biases;
  int bias_count, early_bias_count;
  int min_tokens;
  const uint32_t *mask;  // optional; see "Masks" below
} sampling_rules;

// The caller has checked that the tokens exist, and fit the context with `max_tokens` more.
typedef struct {
  void *owner;  // not NULL; comes back in its reports
  const char *tenant;
  int32_t priority;   // among the tenant's requests; lower is sooner
  uint64_t group_id;  // equal for the choices of one request; 0: it stands alone
  scoped_prompt prompt;
  int generated_count;  // how many of the prompt's last tokens an earlier call generated
  int score_from;       // without `max_tokens`, the position of the first token to score; 0: none
  int max_tokens;       // 0: a prefill, which generates nothing
  int top_count;        // the likeliest tokens to report with each output
  sampling_rules rules;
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
  const step_output *outputs;  // new scores or tokens, each followed by `top_count` more
  int output_count;
  int cached_tokens;
  sequence_outcome outcome;
  const int32_t *drafts;  // of a masked sequence: those that its next step should verify
  int draft_count;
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
  uint64_t backlog_tokens;  // prompt tokens that no step has had yet
  double kv_usage;
  double prefill_rate;  // as in pace.h
  uint64_t preemptions;
  uint64_t encoded_images;
  uint64_t verified_drafts, accepted_drafts;
  uint64_t stream_steps, committed_rows;  // in decode steps, summed over streams

  double host_usage;                       // as in `host_pool_stats`
  uint64_t host_evicted_pages;             // likewise
  uint64_t copied_bytes[DIRECTION_COUNT];  // between the tiers
  uint64_t restores;                       // starts that needed pages from host memory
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

// The tokens that the device's KV pages can hold.
uint64_t scheduler_cache_tokens(const scheduler *self);

// ---- The host tier
//
// A sequence whose prefix is in host memory takes its slot and pages at once, and joins steps once
// its copies have ended. The other sequences run meanwhile.

// The copies to queue, in order, after each `scheduler_plan` and before its step. They and that
// plan last until the next call of any other function here.
int scheduler_take_copies(scheduler *self, const copy_batch **batches);

// Before each `scheduler_plan`. `now` is in seconds.
void scheduler_note_copies(scheduler *self, const copy_progress *progress, double now);

// ---- Images
//
// A prompt runs up to the first image that is not encoded, and waits there for its pixels.

typedef struct {
  void *owner;
  int index;  // among its prompt's media
  image_key key;
} pixel_request;

// After each `scheduler_plan`. They last until the next.
int scheduler_take_pixel_requests(scheduler *self, const pixel_request **requests);

// Answers a request, even one whose sequence has gone, and takes the pixels over. With NULL, the
// next prompt that needs the image asks again.
void scheduler_give_pixels(scheduler *self, const image_key *key, uint8_t *pixels);

// ---- Masks
//
// A sequence with a grammar is masked. After each report of one that is still running, its owner
// makes the next mask, and one more after each of the report's drafts. The scheduler does not read
// them meanwhile, but may still put the sequence in a step, since a step samples only once it is
// collected or the next is submitted. So before either of those, and before `scheduler_plan`, each
// sequence for which `scheduler_needs_mask` is true must get its mask or drop its sample.

bool scheduler_needs_mask(const sequence *target);

// Returns the slot in which the caller must set the masks, or NO_SLOT. After a mask that
// `was_late`, the sequence joins no step until it has the next one, so that it holds up nobody.
int scheduler_give_mask(sequence *target, bool was_late);

// Returns the slot in which the caller must set a count of 0 masks. The newest step then leaves the
// sequence where it was, unless its masks still come before the step samples.
int scheduler_drop_sample(sequence *target);
