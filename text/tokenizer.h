// A BPE tokenizer: text to token ids, and the bytes that each token stands for.
//
// It gives the same ids as Python's `tokenizers`, in O(n log n) time. A loaded tokenizer never
// changes, so any number of threads may use it at once.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/memory.h"
#include "base/status.h"

typedef struct tokenizer tokenizer;

typedef ARRAY(int32_t) token_array;

typedef struct {
  bool add_special;    // put the tokenizer's own tokens, such as BOS, around the text
  bool parse_special;  // read "<eos>" and the like in the text as that token, not as characters
} encode_options;

// Loads the contents of a tokenizer.json. `json` may be released afterwards.
MUST_USE status tokenizer_from_json(const char *json, size_t size_bytes, tokenizer **out_tokenizer);
void tokenizer_destroy(tokenizer *self);

// One more than the highest id. A model's vocabulary may be padded beyond it.
int32_t tokenizer_size(const tokenizer *self);

// Appends the text's ids to `tokens`, or nothing on failure. Invalid UTF-8 is INVALID_ARGUMENT.
MUST_USE status tokenizer_encode(const tokenizer *self, const char *text, size_t size_bytes,
                                 encode_options options, token_array *tokens);
