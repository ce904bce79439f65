// Shows that a rank reads the right weights, whatever the format.
#pragma once

#include "model/description.h"

// Fails unless slices of each matrix decode to the same numbers as those places of the whole.
MUST_USE status check_slices(const model_description *shape);
