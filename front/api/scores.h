// Log-probabilities, kept as the JSON that will be sent. Any one thread may use a list.
#pragma once

#include "rpc/inference.h"
#include "text/span.h"

typedef struct score_page score_page;

// Starts zeroed. It grows by pages: with one buffer each, a request's many choices would all be
// reallocated at the same step.
typedef struct {
  ARRAY(score_page) pages;
  size_t size_bytes;
  size_t characters;    // before the next token
  size_t taken_tokens;  // before the first page, once `take_chat_entries` has freed some
} score_lists;

// Each adds the tokens of a reply. A log-probability of NaN is a token that has none.
typedef void score_adder(score_lists *self, const decode_reply *reply);
score_adder add_chat_scores, add_completion_scores;

// Each writes the value of `logprobs`. `before` may be NULL.
void write_chat_scores(byte_array *out, const score_lists *self);
void write_completion_scores(byte_array *out, const score_lists *before, const score_lists *self);

// Appends the entries that `add_chat_scores` made for the tokens from `first` to before `end`, each
// after a comma. No token before `end` can be taken again.
void take_chat_entries(byte_array *out, score_lists *self, size_t first, size_t end);

// Frees the lists, and keeps the count of characters.
void score_lists_clear(score_lists *self);
