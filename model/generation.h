// Reads a checkpoint's generation config.
#pragma once

#include "model/model.h"

// Sets the default sampling, the end tokens and the suppressed tokens of a model that is already
// described.
MUST_USE status read_generation(const checkpoint *source, model *self);
