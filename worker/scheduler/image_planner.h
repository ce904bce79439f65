// Gets a prompt's images ready for its next chunk. Private to the scheduler.
//
// Once a running prompt is within one step of an image, the image gets rows in the image cache and
// its pixels are requested. When they have come, it is encoded during the prompt's turns, out of
// the same time budget as the prompt's tokens. One image is encoded at a time, so a prompt may have
// to finish another prompt's image first. Images that the prefix cache covers are never touched.
#pragma once

#include "base/memory.h"
#include "worker/scheduler/pace.h"
#include "worker/scheduler/sequence.h"

typedef struct {
  image_capacity capacity;
  image_cache cache;
  cached_image *encoding;  // NULL, or the image that is partly encoded
  ARRAY(pixel_request) requests;
  uint64_t encoded_images;

  // For the step being planned.
  ARRAY(step_encoding) encodings;
  step_work work;
} image_planner;

void image_planner_init(image_planner *self, const image_capacity *capacity);
void image_planner_deinit(image_planner *self);

// Frees the last step's encodings, and starts a new round of the image cache.
void image_planner_begin_step(image_planner *self);

// Before any prompt's turn, call `keep` for each running sequence, which protects the images that
// it is about to need. Then `drop_unkept` gives up a partly encoded image that none of them needs.
void image_planner_keep(image_planner *self, const sequence *running, int step_tokens);
void image_planner_drop_unkept(image_planner *self);

// As `pace_spend`, for a prompt with images. Its chunk may be empty.
int image_planner_spend(image_planner *self, const pace *prices, prompt_budget *budget,
                        sequence *next);

// As `scheduler_give_pixels`.
void image_planner_give_pixels(image_planner *self, const image_key *key, uint8_t *pixels);
