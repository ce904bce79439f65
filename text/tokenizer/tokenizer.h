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
#include "text/span.h"

typedef struct tokenizer tokenizer;

typedef ARRAY(int32_t) token_array;

typedef struct {
  bool add_special;    // put the tokenizer's own tokens, such as BOS, around the text
  bool parse_special;  // read "<eos>" and the like in the text as that token, not as characters
  // Optional: for each byte, whether it is untrusted. A control token is recognized only where none
  // of its bytes is.
  const bool *foreign;
} encode_options;

// Loads the contents of a tokenizer.json, with the changes of overrides.h unless those are empty.
// Both may be released afterwards.
MUST_USE status tokenizer_from_json(span json, span overrides, tokenizer **out_tokenizer);
void tokenizer_destroy(tokenizer *self);

// One more than the highest id. A model's vocabulary may be padded beyond it.
int32_t tokenizer_size(const tokenizer *self);

// The bytes that a token stands for, which are none for a special one.
span tokenizer_bytes(const tokenizer *self, int32_t id);

// Control tokens give a chat its structure. They are the special tokens, and some added ones such
// as "<think>" (docs/chat.md has the rule). Returns a control token's text, and an empty span for
// any other id.
span tokenizer_control_name(const tokenizer *self, int32_t id);
bool tokenizer_has_control(const tokenizer *self, span name);

// The id of the BPE token or control token with this text, or -1.
int32_t tokenizer_find(const tokenizer *self, span text);

// Appends the text's ids to `tokens`, or nothing on failure. Invalid UTF-8 is INVALID_ARGUMENT.
MUST_USE status tokenizer_encode(const tokenizer *self, const char *text, size_t size_bytes,
                                 encode_options options, token_array *tokens);
