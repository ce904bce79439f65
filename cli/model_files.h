// The MODEL operand, with its drafter and vision tower, found and opened. No weights are read and
// no device is touched.
#pragma once

#include "cli/settings.h"
#include "image/processor.h"
#include "model/drafters/drafters.h"
#include "model/families/towers.h"
#include "model/model.h"

typedef struct {
  char *name;  // --name, else the id or the last part of the path
  checkpoint *checkpoint;
  model *model;
  checkpoint *draft_checkpoint;  // NULL unless --draft names one
  drafter *drafter;              // NULL: none
  image_processor images;
  checkpoint *tower_checkpoint;  // NULL without an mmproj file
  vision_tower *tower;           // NULL: it takes no images
} model_files;

// Downloads the model if need be. `out` needs closing even after a failure.
MUST_USE status model_files_open(const settings *asked, model_files *out);

// Accepts zeroed files.
void model_files_close(model_files *self);
