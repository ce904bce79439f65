// Log-probabilities, kept as the JSON that will be sent. Any one thread may use a list.
#pragma once

#include "rpc/inference.h"
#include "text/span.h"

// Each array has the items of a list, without its brackets. Starts zeroed.
typedef struct {
  byte_array entries;                         // of a chat
  byte_array tokens, logprobs, top, offsets;  // of a completion
  size_t characters;                          // before the next token
} score_lists;

// Each adds the tokens of a reply. A log-probability of NaN is a token that has none.
typedef void score_adder(score_lists *self, const decode_reply *reply);
score_adder add_chat_scores, add_completion_scores;

// Each writes the value of `logprobs`. `before` may be NULL.
void write_chat_scores(byte_array *out, const score_lists *self);
void write_completion_scores(byte_array *out, const score_lists *before, const score_lists *self);

size_t score_lists_bytes(const score_lists *self);

// Frees the lists, and keeps the count of characters.
void score_lists_clear(score_lists *self);
