// A GGUF file's tokenizer, as a tokenizer.json and its overrides. `keys` are the file's.
#pragma once

#include "base/json.h"

// An unknown tokenizer model or pre-tokenizer is UNIMPLEMENTED, and the error names it.
//
// The ids of stored sessions hold a hash of the result, so the bytes that a file converts to must
// never change. Corrections go in the overrides.
MUST_USE status gguf_tokenizer_json(const json_t *keys, json_t **out);

// Fills an empty object with all else that llama.cpp does with these keys. See overrides.h.
MUST_USE status gguf_tokenizer_overrides(const json_t *keys, json_t *overrides);

// The text of the token with a role such as "eos", or NULL.
json_t *gguf_token_for(const json_t *keys, const char *role);

// The text of the token that starts every prompt, or NULL.
json_t *gguf_first_token(const json_t *keys);
