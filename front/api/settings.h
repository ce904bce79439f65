// The fields of a request that say how to generate, whatever its prompt.
#pragma once

#include "front/api/generation.h"

// What every API takes: the model, `stream`, sampling, limits and vLLM's additions to them. The
// APIs differ in their keys for `max_tokens` and `stop`.
void read_settings(const fields *body, const char *max_tokens_key, const char *stop_key,
                   generation_request *out);

// `read_settings`, and the further fields that chat completions and completions share.
void read_openai_settings(const fields *body, generation_request *out);

// Sets `logprobs`, and `top_logprobs` from the field `count_key`, which may be NULL.
void read_logprobs(const fields *body, bool is_wanted, const char *count_key, decode_request *out);
