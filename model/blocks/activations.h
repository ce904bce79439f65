#pragma once

#include "model/description.h"
#include "model/state/kv_plan.h"

// Settles which of a model's products may quantize their inputs. Routers and the head never do.
void choose_activations(model_description *model, activation_option option);
