// A step: the ragged batch that a scheduler asks a runner to compute.
//
// Each sequence brings one token or many, and may ask for outputs after several of them. That one
// shape covers decode, chunked prefill and scoring.
#pragma once

#include <stdint.h>

#include "model/sampling/sampling.h"
#include "model/state/host_layout.h"
#include "model/step/images.h"

enum { TOP_LIMIT = 20 };  // of `top_count`, which is also at most the vocabulary

// The most rows that a sequence brings to a decode step: its last sample, and drafts.
enum { DECODE_ROW_LIMIT = 8 };

typedef enum {
  ROWS_PREFILL,  // The host gives the tokens and their position, and all rows are kept.
  ROWS_DECODE,   // The slot's cursor on the device gives them, and each row is sampled (cursor.h).
} rows_kind;

enum { SNAPSHOT_LIMIT = 4 };

// A sequence's recurrent state, as page tables of `state_pages` pages each (recurrent.h).
typedef struct {
  const int32_t *from;  // as its last step left it, or a snapshot at its position; unread at 0
  const int32_t *to;    // may be `from`

  // Snapshots for the prefix cache. Each is written by the step that brings the state to its
  // position, a multiple of PAGE_TOKENS. As the state lags behind decode rows (delta_net.h), that
  // is at the latest the step that commits DECODE_ROW_LIMIT tokens past the position.
  int snapshot_count;
  const int *positions;
  int32_t *const *snapshots;
} step_states;

typedef struct {
  // A number below the runner's `slots` that no other live sequence has. The slot keeps the
  // sequence's cursor, its token counts for the penalties, its biases and its mask.
  int slot;

  int position;  // of the first token; the pages hold the keys and values of all before it

  // For decode rows `position` is a lower bound: steps in flight may accept drafts, and so raise it
  // by up to this many.
  int position_slack;
  int token_count;
  rows_kind kind;
  const int32_t *tokens;  // of prefill rows
  int32_t next_token;     // that follows them, if it is known; a drafter may read it

  // For each pool, the page of position p is pages[pool][p / PAGE_TOKENS]. Entries before
  // `first_page_seen` and after the last token's are not read. New keys and values are written.
  const int32_t *pages[POOL_LIMIT];
  step_states states;

  // The outputs predict what follows tokens first_output, first_output + 1, and so on.
  int first_output;
  int output_count;
  const int32_t *targets;  // the tokens to score, one for each output; NULL: they are sampled
  sampling sampling;
  bool ignores_logprob;  // The sample's logprob may be anything.
  bool biased;           // the sample follows the slot's biases
  bool masked;           // the sample obeys the slot's grammar mask
  int top_count;  // each output is followed by this many more: the likeliest tokens, best first

  const step_image *images;  // all of its own, in order
  int image_count;
} step_sequence;

// All decode sequences of a step have the same number of rows. A sequence that samples has its
// outputs followed by `draft_count` more, whose tokens are its new drafts.
typedef struct {
  int sequence_count;
  const step_sequence *sequences;
  int draft_count;    // that the drafter is to leave in each cursor, for the next step
  copy_marks awaits;  // it starts once these batches of `runner_copy_pages` have ended

  // Image encodings, which run before the rows. A step that has some may have no sequence.
  int encoding_count;
  const step_encoding *encodings;
} step;

typedef struct {
  int32_t token;
  float bias;
} token_bias;

enum {
  TOKEN_FAILED = -1,    // a logit was not finite, or the mask was empty
  TOKEN_REJECTED = -2,  // the row follows a wrong draft, or has no mask
};

typedef struct {
  int32_t token;  // the sample, the target, or one of the above
  float logprob;  // the model's own, before temperature and penalties
} step_output;

// The first page that a query at `position` reads in a pool that keeps `window` keys (0: all).
static inline int first_page_seen(int position, int window) {
  return window && position >= window ? (position - window + 1) / PAGE_TOKENS : 0;
}
