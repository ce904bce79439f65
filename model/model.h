// An opened model: its layers, its weights ready to be read, and its generation defaults.
//
// Opening checks every name, type and shape, and reads only small tensors.
#pragma once

#include "base/status.h"
#include "checkpoint/checkpoint.h"
#include "model/description.h"
#include "model/sampling/sampling.h"

enum { END_TOKEN_LIMIT = 16 };

typedef struct {
  const char *family;  // such as "gemma4"
  model_description description;
  sampling default_sampling;  // from the generation config; its seed means nothing
  int end_token_count;
  int32_t end_tokens[END_TOKEN_LIMIT];
  ARRAY(int32_t) suppressed_tokens;  // never drawn; distinct, ascending, and not all the vocabulary
} model;

// The checkpoint must outlive the model.
MUST_USE status model_open(checkpoint *source, model **out);

// Accepts NULL.
void model_close(model *self);

// Replaces keys of the generation config, before the model is opened.
void model_override_generation(checkpoint *source, json_t *settings);

// A generation setting that would change replies, and that Sheaf lacks, is UNIMPLEMENTED.
MUST_USE status model_check_generation(const checkpoint *source);

// Ignores a token that is already an end token, or is outside the vocabulary.
MUST_USE status model_add_end_token(model *self, int64_t token);

// The weights that share a role, a format and an encoding.
typedef struct {
  const char *role;    // such as "attention" or "experts"
  const char *format;  // such as "NVFP4"
  encoding_name encoding;
  size_t weight_count;
  size_t size_bytes;   // once encoded
  size_t token_bytes;  // of those, what decoding one token reads
} weight_usage;

// Lists every weight of the model, by role. The caller frees the list.
weight_usage *model_list_usage(const model *self, int *count);
