// What a folder's small JSON files say of its tokenizer, as transformers 5 understands them.
#pragma once

#include "base/json.h"

// Parsed files, of which any may be NULL.
typedef struct {
  json_t *model_config;  // config.json
  json_t *config;        // tokenizer_config.json
  json_t *special_tokens_map;
  json_t *added_tokens;
  bool has_tokenizer_json;
} tokenizer_files;

// Fills two empty objects: the overrides (overrides.h), and the text of each special token by its
// name, such as "eos_token". A class or a key that Sheaf cannot follow is UNIMPLEMENTED.
MUST_USE status read_tokenizer_config(const tokenizer_files *files, json_t *overrides,
                                      json_t *named_tokens);
