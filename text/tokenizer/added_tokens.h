// Finds added tokens in text: the leftmost first, and of those the longest.
//
// A finished set is immutable and may be shared.
#pragma once

#include "text/tokenizer/pair_map.h"
#include "text/tokenizer/pipeline.h"

// A search may read this far ahead from each byte of the text.
enum { MAX_ADDED_TOKEN_BYTES = 1024 };

typedef struct {
  added_token_spec spec;  // its text is needed only until `added_tokens_init` returns
  int32_t id;
  bool is_control;
  bool only_guarded;  // a raw copy of a normalized control token, used only with `foreign`
} added_token;

typedef struct {
  ARRAY(added_token) tokens;
  pair_map children;  // a trie, from a node and a byte to a node; the root is 0
  int32_t *endings;   // by node: the index of the token that ends there, or NONE
  bool first_bytes[256];
  pattern *word_character, *white_space;
} added_tokens;

typedef struct {
  const added_tokens *set;
  bool parse_special;
  matcher *search;
  token_array *tokens;  // receives the ids that are found
  piece_sink *sink;     // receives the text between them
  void *context;
  bool finds_no_controls;  // control tokens were found before normalization
  const bool *foreign;     // optional, for each byte of the piece: see encode_options
} added_tokens_run;

// Indexes `set->tokens`. The rest of the set starts zeroed.
MUST_USE status added_tokens_init(added_tokens *set);
void added_tokens_deinit(added_tokens *set);

void added_tokens_feed(const added_tokens_run *run, piece whole);
