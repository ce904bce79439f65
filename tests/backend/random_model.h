// A small model that uses every feature of a description, in BF16 and NVFP4.
#pragma once

#include "tests/backend/random_weights.h"

enum { RANDOM_MODEL_VOCABULARY = 320, RANDOM_MODEL_CONTEXT = 256, RANDOM_MODEL_WINDOW = 40 };

model_description *random_model(random_weights *made);
