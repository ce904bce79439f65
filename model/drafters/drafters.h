// Makes the drafters of this folder. A drafter borrows its target and its checkpoint, and serves
// one runner.
#pragma once

#include "checkpoint/checkpoint.h"
#include "model/run/drafter.h"

// Prompt lookup (n-gram) drafting, from each sequence's own tokens.
drafter *lookup_create(const model_description *target);

typedef struct {
  const checkpoint *source;
  const model_description *target;
  bool keeps_weights;  // as stored. Otherwise they are quantized at load, for faster drafts.
} drafter_source;

// Loads a trained drafter. If it does not fit the target, the error names the key that differs.
MUST_USE status drafter_open(drafter_source from, drafter **out);

// Whether a model's checkpoint also holds a drafter for it.
bool drafter_is_built_in(const checkpoint *source);

// Accepts NULL.
void drafter_destroy(drafter *self);
