// A GGUF file's tokenizer, as a tokenizer.json and its overrides. `keys` are the file's.
#pragma once

#include "base/json.h"

// A kind or a pre-tokenizer that is unknown is UNIMPLEMENTED, and is named.
//
// Each stored session's id holds a hash of the result, so a file that converts today must always
// convert to the same bytes. Corrections go in the overrides.
MUST_USE status gguf_tokenizer_json(const json_t *keys, json_t **out);

// Fills an empty object with all else that llama.cpp does with these keys. See overrides.h.
MUST_USE status gguf_tokenizer_overrides(const json_t *keys, json_t *overrides);

// The text of the token with a role such as "eos", or NULL.
json_t *gguf_token_for(const json_t *keys, const char *role);

// The text of the token that starts every prompt, or NULL.
json_t *gguf_first_token(const json_t *keys);
