// Reads a model's matrices as a backend would.
#pragma once

#include <stdio.h>

#include "model/model.h"

// `out` is NULL, or gets each part's decoded weights in turn, as F32 [bank][rows][columns].
MUST_USE status read_model(const model_description *shape, FILE *out);
