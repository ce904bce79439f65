// Finds a checkpoint's family, and has it describe the model.
#pragma once

#include "checkpoint/checkpoint.h"
#include "model/description.h"

// `out` starts zeroed, and needs `description_deinit` even after a failure.
MUST_USE status describe_model(const checkpoint *source, const char **family_name,
                               model_description *out);
void description_deinit(model_description *self);
