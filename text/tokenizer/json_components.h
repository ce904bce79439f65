// Lowers the normalizer, pre-tokenizer, post-processor and decoder of a tokenizer.json to a spec.
#pragma once

#include "base/json.h"
#include "text/tokenizer/spec.h"

MUST_USE status read_components(const json_t *root, tokenizer_spec *spec);

MUST_USE status read_token_id(const json_t *value, int32_t *out_id);
