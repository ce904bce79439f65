// A GGUF file's tokenizer, as the tokenizer.json that the model has on Hugging Face.
#pragma once

#include "base/json.h"

// `keys` are the file's. A kind or a pre-tokenizer that is unknown is UNIMPLEMENTED, and is named.
MUST_USE status gguf_tokenizer_json(const json_t *keys, json_t **out);

// The text of the token whose id is under "tokenizer.ggml.`role`_token_id", or NULL.
json_t *gguf_token_for(const json_t *keys, const char *role);
