// What `sheaf inspect --plan` prints: the kernels that each distinct matrix product would run, at
// several step sizes.
#pragma once

#include "base/status.h"
#include "model/description.h"

MUST_USE status print_plan_table(const model_description *shape);
