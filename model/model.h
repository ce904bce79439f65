// A checkpoint, understood: its layers, its weights ready to be read, and how it likes to generate.
//
// Opening checks every name, type and shape, and reads only small tensors.
#pragma once

#include "base/status.h"
#include "checkpoint/checkpoint.h"
#include "model/description.h"
#include "model/sampling.h"

enum { END_TOKEN_LIMIT = 16 };

typedef struct {
  const char *family;  // such as "gemma4"
  model_description description;
  sampling default_sampling;  // from the generation config; its seed means nothing
  int end_token_count;
  int32_t end_tokens[END_TOKEN_LIMIT];
} model;

// The checkpoint must outlive the model.
MUST_USE status model_open(checkpoint *source, model **out);
void model_close(model *self);
