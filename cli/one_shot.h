// What a command with one prompt calls: the server of --server, or MODEL, loaded for that prompt.
#pragma once

#include "cli/stack.h"

typedef struct {
  service *service;
  Sheaf__V1__Prompt prompt;

  loop *loop;
  stack *stack;
  token_array encoded;
  Sheaf__V1__Tokens tokens;
} one_shot;

// The prompt is --prompt-ids, or else `text`. Up to `max_tokens` may follow it, as in stack.h.
// `self` must stay where it is, and needs closing even after a failure.
MUST_USE status one_shot_open(one_shot *self, const settings *asked, byte_string text,
                              int max_tokens);
void one_shot_close(one_shot *self);
