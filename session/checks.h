// What makes a request valid for a model, and what its unset fields mean.
#pragma once

#include "session/sessions.h"

// Accepts the model's name, its fingerprint, or an empty name.
MUST_USE status check_model_name(const served_model *served, byte_string name);

// Checks the tokens that a call appends to the `kept` ones, and the list that results.
MUST_USE status check_prompt(const served_model *served, size_t kept, const int32_t *ids,
                             size_t count);

// Sets every field of `out`, from `given`, which may be NULL, or else from the model's defaults.
MUST_USE status complete_sampling(const served_model *served, const Sheaf__V1__Sampling *given,
                                  Sheaf__V1__Sampling *out);

// Fits `max_tokens` and `min_tokens` to a list of `length` tokens, and checks `generated_from`.
MUST_USE status complete_budget(const served_model *served, decode_request *request, size_t length);

// Sets `logprobs_from`, if scores are asked for, for a list of `length` tokens whose prompt starts
// at `kept`. Refuses more scores than a reply can hold.
MUST_USE status complete_scoring(prefill_request *request, size_t kept, size_t length);

MUST_USE status check_top_logprobs(const served_model *served, bool logprobs, uint32_t top_count);

MUST_USE status check_cache_salt(byte_string salt);

// Checks a Decode's `top_logprobs`, biases, stop tokens, salt and grammar.
MUST_USE status check_decode_extras(const served_model *served, const decode_request *request);
