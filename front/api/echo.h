// The `echo` option of /v1/completions: a prompt's text and, if asked for, its log-probabilities.
#pragma once

#include "front/api/scores.h"
#include "front/http/exchange.h"

typedef struct {
  byte_string text;    // if this is empty at the start, it is made from the tokens
  score_lists scores;  // of which the first token has none
} echoed_prompt;

typedef void echo_callback(void *context, const status *result);

// All must last until `done`, which may run before this returns.
void echo_start(exchange *client, const decode_request *settings, Sheaf__V1__Prompt *tokens,
                echoed_prompt *out, echo_callback *done, void *context);
