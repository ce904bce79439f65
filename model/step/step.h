// A step: the ragged batch that a scheduler asks a runner to compute.
//
// Each sequence brings one token or many, and may ask for outputs after several of them. That one
// shape covers decode, chunked prefill and scoring.
#pragma once

#include <stdint.h>

#include "model/description.h"
#include "model/sampling/sampling.h"

enum { PAGE_TOKENS = 32 };
enum { TOP_LIMIT = 20 };  // of `top_count`, which is also at most the vocabulary

typedef struct {
  // A number below the runner's `slots` that no other live sequence has. The slot keeps the
  // sequence's last sampled token and its token counts for the penalties, its biases and its mask.
  int slot;

  int position;  // of the first token; the pages hold the keys and values of all before it
  int token_count;
  const int32_t *tokens;  // NULL: one token, the last that was sampled in this slot

  // For each pool, the page of position p is pages[pool][p / PAGE_TOKENS]. Entries before
  // `first_page_seen` and after the last token's are not read. New keys and values are written.
  const int32_t *pages[POOL_LIMIT];

  // The outputs predict what follows tokens first_output, first_output + 1, and so on.
  int first_output;
  int output_count;
  const int32_t *targets;  // the tokens to score, one for each output; NULL: sample the one output
  sampling sampling;
  bool ignores_logprob;  // of the sample, which may then be anything
  bool biased;           // the sample follows the slot's biases
  bool masked;           // the sample keeps to the slot's mask
  int top_count;  // each output is followed by this many more: the likeliest tokens, best first
} step_sequence;

typedef struct {
  int sequence_count;
  const step_sequence *sequences;
} step;

typedef struct {
  int32_t token;
  float bias;
} token_bias;

enum { TOKEN_FAILED = -1 };

typedef struct {
  int32_t token;  // the sample or the target; TOKEN_FAILED for a non-finite logit or empty mask
  float logprob;  // the model's own, before temperature and penalties
} step_output;

// The first page that a query at `position` reads in a pool that keeps `window` keys (0: all).
static inline int first_page_seen(int position, int window) {
  return window && position >= window ? (position - window + 1) / PAGE_TOKENS : 0;
}
