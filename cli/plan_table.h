// What `sheaf inspect --plan` prints: the kernels of each distinct product, by the size of a step.
#pragma once

#include "base/status.h"
#include "model/description.h"

MUST_USE status print_plan_table(const model_description *shape);
