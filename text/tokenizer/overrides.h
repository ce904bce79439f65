// What transformers or llama.cpp changes in a tokenizer as it loads one, as a JSON object.
// Every key is optional.
//
//   "parts"         replace the tokenizer.json's "normalizer", "pre_tokenizer" and "decoder", and
//                   single keys of its "model"
//   "byte_level"    "parts" applies only to a byte-level vocabulary (true), or only to one of
//                   SentencePiece's kind (false)
//   "added_tokens"  in order, each is added, or else its keys replace those of the token with the
//                   same "content". One with "if_missing" leaves that token alone
//   "first_token"   the text of the token that goes before a prompt
//   "last_token"    and of the one that goes after it
#pragma once

#include "base/json.h"

// Changes a parsed tokenizer.json by the first three keys. Accepts NULL overrides.
void apply_overrides(json_t *root, const json_t *overrides);
