// The well-known ways to cut text before BPE, as parts of a tokenizer.json. GGUF files and
// transformers' tokenizer classes only name them.
#pragma once

#include "base/json.h"

typedef struct {
  const char *names;      // its values of tokenizer.ggml.pre, each between spaces
  const char *splits[3];  // patterns that cut the text in turn; none: GPT-2's
  bool single_digits, composes, ignores_merges, adds_bos;  // `composes` is NFC normalization
} pre_tokenizer;

// By GGUF's name for it, or NULL.
const pre_tokenizer *find_pre_tokenizer(const char *name);

// These two set keys of `root` and of its "model".

// For a vocabulary that spells each byte as a letter, as GPT-2's does.
void put_byte_level_parts(json_t *root, const pre_tokenizer *kind, bool add_prefix_space);

// For SentencePiece's kind, in which a space is "▁" and an unknown character becomes byte tokens.
// `prepend_scheme` is "first", "always" or "never".
void put_metaspace_parts(json_t *root, const char *prepend_scheme);
