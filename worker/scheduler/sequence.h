// One request's progress through its list of tokens. Private to the scheduler.
//
//     0 ........... computed ........... queued ........... end
//       in its pages       in steps under way       to do
//
// When it generates, `queued` may pass `length`: a step can be queued for a token that the step
// before it has yet to sample.
#pragma once

#include <sys/queue.h>

#include "worker/cache/kv_cache.h"
#include "worker/scheduler/scheduler.h"

enum { NO_SLOT = -1 };

struct sequence {
  void *owner;  // NULL once it has ended
  sampling sampling;
  bool generates;
  bool ignore_eos;
  bool ignores_logprobs;
  bool paused;
  int top_count;
  const token_bias *biases;
  int bias_count;
  const uint32_t *mask;

  int32_t *tokens;
  int length;
  int generated_from;
  int end;  // the number of tokens to run: the last that it generates never does
  int queued;
  int computed;
  int next_scored;    // the position of the next token to score; INT_MAX if it scores none
  int cached_tokens;  // -1 until it first starts

  int slot;
  page_table table;
  int chunk;  // its tokens in the step being planned
  TAILQ_ENTRY(sequence) link;
};

sequence *sequence_create(const sequence_request *request);
void sequence_destroy(sequence *self);

// The most tokens that it could bring to the next step.
int sequence_tokens_ready(const sequence *self);

// Whether its latest sample needs a mask that depends on an earlier step, still under way.
bool sequence_awaits_mask(const sequence *self);

// The most tokens that it may take from the cache: the rest give outputs that it needs.
int sequence_cache_limit(const sequence *self);

// Queues its `chunk`.
step_sequence sequence_queue_chunk(sequence *self);
