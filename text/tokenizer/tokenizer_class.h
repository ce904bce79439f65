// transformers' tokenizer classes. Most take only the vocabulary, the merges and the post-processor
// from tokenizer.json, and build the other parts themselves.
#pragma once

#include "text/tokenizer/tokenizer_config.h"

typedef struct {
  const char *name;
  const char *pre_tokenizer;  // of a byte-level class: its name in pre_tokenizers.h
  enum { KEEPS_PARTS, BYTE_LEVEL_PARTS, LLAMA_PARTS, GEMMA_PARTS } parts;
  const char *bos, *eos, *unk, *pad, *mask;  // defaults, where the files name none
  bool resets_special_tokens;                // special tokens lose flags such as "lstrip"
} tokenizer_class;

// The class that AutoTokenizer picks.
MUST_USE status choose_tokenizer_class(const tokenizer_files *files, const tokenizer_class **out);

// Sets "parts" and "byte_level" (overrides.h), unless the class keeps tokenizer.json's own parts.
void override_class_parts(const tokenizer_class *class, const tokenizer_files *files,
                          json_t *overrides);
