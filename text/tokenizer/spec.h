// A tokenizer as plain data, whichever kind of file described it.
//
//   text -> added tokens -> normalizer -> normalized added tokens -> pre-tokenizer -> BPE -> ids
//
// A reader fills in a spec, whose spans are valid UTF-8 and borrow from the reader's input.
// `tokenizer_create` checks that the parts agree and copies what it keeps.
#pragma once

#include <stdbool.h>

#include "text/span.h"
#include "text/tokenizer/tokenizer.h"

typedef enum {
  STAGE_SPLIT,              // cuts a piece at the matches of `pattern`
  STAGE_REPLACE,            // turns each match of `pattern` into `text`
  STAGE_PREPEND,            // puts `text` before a piece
  STAGE_ENSURE_PREFIX,      // the same, unless it is there already
  STAGE_NFC,                // composes characters
  STAGE_TO_BYTE_LETTERS,    // writes each byte as a printable character, as GPT-2 does
  STAGE_FROM_BYTE_LETTERS,  // the reverse
  STAGE_FROM_BYTE_TOKEN,    // turns a piece such as "<0x0A>" into that byte
} stage_kind;

// What a split does with its matches.
typedef enum {
  SPLIT_ISOLATED,
  SPLIT_REMOVED,
  SPLIT_MERGED_WITH_PREVIOUS,
  SPLIT_MERGED_WITH_NEXT,
  SPLIT_CONTIGUOUS,
} split_behavior;

typedef struct {
  span source;
  bool is_regex;  // in Oniguruma's dialect; otherwise literal
} pattern_spec;

typedef struct {
  stage_kind kind;
  pattern_spec pattern;
  span text;
  split_behavior behavior;
  bool invert;         // a split's matches and the text between them change roles
  bool only_at_start;  // the prefix is for the text's first piece alone
} stage_spec;

typedef ARRAY(stage_spec) pipeline_spec;

typedef struct {
  span left, right;
} merge_spec;

typedef struct {
  ARRAY(span) tokens;        // by id; an unused id has no bytes
  ARRAY(merge_spec) merges;  // the first has the highest priority
  span unknown_token;        // without one, a character that has no token is dropped
  bool fuse_unknown;         // a run of such characters gives one unknown token
  bool byte_fallback;        // such a character is first tried as "<0x..>" tokens
  bool ignore_merges;        // a piece that is itself a token is taken whole
} bpe_spec;

// A token that is found in the text before BPE. It has the id of the BPE token with the same text,
// or else the next free one.
typedef struct {
  span text;
  bool special;      // decodes to nothing, and is found only on request
  bool normalized;   // is found after normalization
  bool single_word;  // is not found next to a letter or digit
  bool strip_left;   // swallows the white space on that side
  bool strip_right;
} added_token_spec;

typedef struct {
  bpe_spec bpe;
  ARRAY(added_token_spec) added_tokens;
  pipeline_spec normalizer;
  pipeline_spec pre_tokenizer;
  pipeline_spec decoder;     // applied to each token alone
  bool strip_leading_space;  // from the start of decoded text
  token_array prefix, suffix;
  span first_token, last_token;  // if given, the token that is all of the prefix or suffix
} tokenizer_spec;

void tokenizer_spec_deinit(tokenizer_spec *spec);

MUST_USE status tokenizer_create(const tokenizer_spec *spec, tokenizer **out_tokenizer);
