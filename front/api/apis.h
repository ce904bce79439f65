// The handlers that routes.c maps paths to.
#pragma once

#include "front/api/generation.h"

extern const generation_api chat_api, completions_api, responses_api, messages_api;

// A request that is one call with one reply.
typedef struct lookup_api lookup_api;
extern const lookup_api models_api, tokenize_api, detokenize_api, count_tokens_api;

// The `read` and `start` of an `http_route` whose `detail` is a `lookup_api`.
void *lookup_read(const void *api, span body, status *fault);
void lookup_start_route(void *task, exchange *client, const status *fault);
