// One request's progress through its list of tokens. Private to the scheduler.
//
//     0 ........... computed ........... queued ........... end
//       in its pages       in steps under way       to do
//
// When it generates, `queued` may pass `length`: a step can be queued for a token that the step
// before it has yet to sample. Such a decode step counts as one token. The drafts that it accepts
// are added when it ends, and until then they are `slack`: the device is at least at `queued`, and
// at most at `queued + slack`.
#pragma once

#include <sys/queue.h>

#include "worker/cache/kv_cache.h"
#include "worker/scheduler/draft_count.h"
#include "worker/scheduler/scheduler.h"

typedef struct tenant_share tenant_share;
typedef struct request_group request_group;

struct sequence {
  void *owner;  // NULL once it has ended
  sampling_rules rules;
  bool generates;
  bool paused;    // its client is not reading
  bool yielding;  // it joins no more steps, and is preempted once those under way have ended
  int top_count;

  int32_t *tokens;
  prompt_media *media;
  step_image *images;  // one for each of those
  int length;
  int generated_from;  // the position of its first generated token
  int end;             // the number of tokens to run, which leaves out the last one generated
  int queued;          // while it waits: the tokens that were cached for it when it joined the line
  int slack;
  int computed;
  int next_scored;    // the position of the next token to score; INT_MAX if it scores none
  int cached_tokens;  // found in the cache when it first started
  bool was_queued;    // it has been in a step

  bool mask_pending;   // its owner is working out the mask that follows from its last token
  bool mask_was_late;  // so it joins a step only once it has its next mask
  bool drops_sample;   // its step under way has no mask, so that sample is discarded

  int32_t drafts[DECODE_ROW_LIMIT];  // those that follow its last token
  int draft_count;
  int queued_draft_count;                         // the drafts that its newest step makes
  draft_record draft_records[QUEUE_DEPTH_LIMIT];  // after each of its last steps, the newest first

  int slot;
  bool decodes;  // its prompt is all queued, so further rows come from the slot's cursor
  bool slot_has_history, slot_has_mask;
  int slot_bias_count;
  page_table table;
  TAILQ_ENTRY(sequence) link;

  // In the step being planned.
  int chunk;         // its number of rows
  bool passed_over;  // its prompt has had its turn, and got no chunk

  // The policy's.
  tenant_share *tenant;
  request_group *group;
  int32_t priority;
  bool is_promoted;  // it has been overtaken so often that it comes before any priority
  uint64_t arrival;
  TAILQ_ENTRY(sequence) tenant_link;
};

sequence *sequence_create(const sequence_request *request, const runner_capacity *capacity);
void sequence_destroy(sequence *self);

bool sequence_may_start(const sequence *self);

// How many of its biases apply to the samples of its `chunk`.
int sequence_bias_count(const sequence *self);

// The most prefill rows that it could bring to the next step, and the most decode rows.
int sequence_prompt_tokens_ready(const sequence *self);
int sequence_row_limit(const sequence *self, const runner_capacity *capacity);

// Whether its `chunk` ends with a sample.
bool sequence_samples(const sequence *self);

// How many of its steps under way sample.
int sequence_samples_under_way(const sequence *self);

// The record that decides its next step's drafts, if `steps_ahead` of its samples are under way. It
// is always from `queue_depth` steps before that step, so the decision does not depend on when
// steps happen to end.
draft_record sequence_draft_record(const sequence *self, const runner_capacity *capacity,
                                   int steps_ahead);

// Takes the drafts of a step that has appended `count` tokens.
void sequence_take_drafts(sequence *self, int count, const step_output *drafts, int draft_count);

// Whether its latest sample needs a mask that depends on an earlier step, still under way.
bool sequence_awaits_mask(const sequence *self);

// The most tokens that it may take from the cache: the rest give outputs that it needs.
int sequence_cache_limit(const sequence *self);

// Moves `queued` past its `chunk`, and returns the chunk's entry in the step.
step_sequence sequence_queue_chunk(sequence *self);
