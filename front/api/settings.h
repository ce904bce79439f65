// The fields of a request that say how to generate, whatever its prompt.
#pragma once

#include "front/api/generation.h"

// What every API takes: the model, `stream`, sampling, limits and vLLM's additions to them. The
// APIs differ in their names for two.
void read_settings(const fields *body, const char *max_tokens_key, const char *stop_key,
                   generation_request *out);

// Those, and what chat completions and completions both have.
void read_openai_settings(const fields *body, generation_request *out);

// Asks for log-probabilities, with as many rivals as the field `count_key` says.
void read_logprobs(const fields *body, bool is_wanted, const char *count_key, decode_request *out);
