// What the server does for each path.
#pragma once

#include "front/http/exchange.h"
#include "front/http/fields.h"

typedef struct {
  // Off the loop: turns the body into a task. Faults go in `body`, and `start` follows either way.
  void *(*read)(fields *body);
  void (*start)(void *task, exchange *client, const status *fault);
} endpoint;

extern const endpoint chat_endpoint, completions_endpoint, models_endpoint, tokenize_endpoint,
    detokenize_endpoint;
