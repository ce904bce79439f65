// Which of a GGUF file's tokens have a role, as llama.cpp decides it. `keys` are the file's.
#pragma once

#include "base/json.h"

// The id under "tokenizer.ggml.`role`_token_id", or else the usual one for the kind of tokenizer,
// or else -1.
json_int_t gguf_token_id(const json_t *keys, const char *role);

// A new list of the ids whose text marks them as the end of a reply.
json_t *gguf_end_tokens_by_text(const json_t *keys);
