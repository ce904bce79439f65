// What a loaded tokenizer holds, for the files that build it, encode and decode.
#pragma once

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/pipeline.h"

typedef struct {
  size_t start, end;
} byte_range;

struct tokenizer {
  added_tokens raw_tokens;
  pipeline normalizer;
  added_tokens normalized_tokens;
  pipeline pre_tokenizer;
  bpe *model;
  token_array prefix, suffix;

  ARRAY(byte_range) decoded;  // by id: a part of `decoded_bytes`, empty for a special token
  byte_range *control_names;  // by id: likewise
  byte_array decoded_bytes;
  bool strip_leading_space;
  bool byte_fallback;
};
