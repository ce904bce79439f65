// Byte-pair encoding: a word starts as its characters, and neighbours merge in order of priority.
//
// A model is immutable and may be shared. A run holds one thread's working memory.
#pragma once

#include "text/tokenizer/pair_map.h"
#include "text/tokenizer/spec.h"

typedef struct bpe bpe;

typedef struct {
  int32_t id;
  int32_t rank;  // of its merge with the next symbol, or NONE
  int32_t previous, next;
} bpe_symbol;

typedef struct {
  const bpe *model;
  token_array *tokens;        // where the ids go
  ARRAY(bpe_symbol) symbols;  // these two start zeroed
  ARRAY(uint64_t) heap;
} bpe_run;

// `*out_model` needs `bpe_destroy` even after a failure.
MUST_USE status bpe_create(const bpe_spec *spec, bpe **out_model);
void bpe_destroy(bpe *model);

// The id of the token with this text, or NONE.
int32_t bpe_find(const bpe *model, span text);

// Appends the ids of a word of valid UTF-8, in O(n log n) time.
void bpe_encode(bpe_run *run, span word);
void bpe_run_deinit(bpe_run *run);
