// Gets a prompt's images ready for its next chunk. Private to the scheduler.
//
// An image that a running prompt is within a step's length of gets rows in the image cache, and its
// pixels are asked for. Once they have come it is encoded in the prompt's turns, out of the same
// time as rows. One image is encoded at a time, so a prompt whose turn it is first finishes
// another's. Images that the prefix cache covers are never touched.
#pragma once

#include "base/memory.h"
#include "worker/scheduler/pace.h"
#include "worker/scheduler/sequence.h"

typedef struct {
  image_capacity capacity;
  image_cache cache;
  cached_image *encoding;  // NULL, or the one of which only some pieces are queued
  ARRAY(pixel_request) requests;
  uint64_t encoded_images;

  // For the step being planned.
  ARRAY(step_encoding) encodings;
  step_work work;
} image_planner;

void image_planner_init(image_planner *self, const image_capacity *capacity);
void image_planner_deinit(image_planner *self);

// Ends the life of the last step's encodings.
void image_planner_begin_step(image_planner *self);

// Before any prompt's turn, each running sequence keeps the images that it is about to need. Then
// an encoding that none has kept is given up.
void image_planner_keep(image_planner *self, const sequence *running, int step_tokens);
void image_planner_drop_unkept(image_planner *self);

// As `pace_spend`, for a prompt with images. Its chunk may be empty.
int image_planner_spend(image_planner *self, const pace *prices, prompt_budget *budget,
                        sequence *next);

// As `scheduler_give_pixels`.
void image_planner_give_pixels(image_planner *self, const image_key *key, uint8_t *pixels);
