// What a checkpoint's image processor does: the size to which it brings an image, the tokens that
// stand for it, and the values that its pixels get.
//
// A resized image is a grid of squares, `patch_side * merge_side` pixels wide, and each square is
// one placeholder token, row by row.
#pragma once

#include <stdint.h>

#include "checkpoint/checkpoint.h"
#include "image/pixels.h"

enum { PATCH_SIDE_LIMIT = 256, MERGE_SIDE_LIMIT = 16 };

typedef enum {
  SIZING_NONE,   // the model takes no images
  SIZING_FILL,   // Gemma 4: scaled up or down to the most that `max_pixels` holds
  SIZING_ROUND,  // Qwen: each side is rounded, and scaled only to keep within the bounds
} image_sizing;

// A plain value. A zeroed one takes no images.
typedef struct {
  image_sizing sizing;
  int patch_side;              // in pixels
  int merge_side;              // in patches
  int min_pixels, max_pixels;  // of a resized image
  int32_t placeholder;         // the token that a chat template writes, once, for an image
  int32_t open, close;         // what the processor puts around the placeholders, or -1
  float scale[3], offset[3];   // for red, green and blue: byte * scale + offset
} image_processor;

// `mmproj` is the tower's file for a GGUF model, and otherwise NULL. `token_limit` replaces the
// checkpoint's most tokens for an image, unless it is 0. `out` is zeroed if there is no tower.
MUST_USE status image_processor_read(const checkpoint *model, const checkpoint *mmproj,
                                     int token_limit, image_processor *out);

static inline int image_token_side(const image_processor *self) {
  return self->patch_side * self->merge_side;
}

// The most placeholder tokens that an image can get.
static inline int image_token_limit(const image_processor *self) {
  if (!self->sizing) return 0;
  return self->max_pixels / (image_token_side(self) * image_token_side(self));
}

typedef struct {
  int rows, columns;  // of tokens
} image_grid;

// The grid of an image whose orientation has been applied. Fails where transformers' processor
// does.
MUST_USE status image_grid_of(const image_processor *self, int width, int height, image_grid *out);
