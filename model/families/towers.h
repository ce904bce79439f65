// Vision towers, from the checkpoint of a multimodal model or from its mmproj file.
#pragma once

#include "image/processor.h"
#include "model/tower/tower.h"

// `source` has the tower's tensors, and `text_source` the config of `text`. `source` must outlive
// the tower.
MUST_USE status tower_open(const checkpoint *source, const checkpoint *text_source,
                           const model_description *text, const image_processor *processor,
                           vision_tower **out);

// Accepts NULL.
void tower_close(vision_tower *self);
