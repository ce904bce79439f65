// A vision tower as data: what turns an image's pixels into rows of a text model's embedding.
//
//     patches -> projection -> + positions -> layers -> merge -> projection
//
// Its layers are blocks like a text model's, in which each patch sees all others. The patches that
// merge into one token are kept next to each other. A NULL norm or matrix is left out.
#pragma once

#include "model/description.h"
#include "model/ops/vision.h"

typedef struct {
  vector *weight;
  vector *bias;
} layer_norm;

enum { PATCH_MATRIX_LIMIT = 2 };

typedef struct vision_tower {
  model_description model;  // its width, its layers and all its weights
  int token_limit;          // of one image
  int merge_side;           // in patches
  int32_t row_token;        // as in `image_capacity`
  bool bidirectional;       // likewise

  patch_format patches;
  layer_norm patch_norm;
  matrix *patch_projections[PATCH_MATRIX_LIMIT];  // whose results are added up
  layer_norm projected_norm;
  vector *positions;  // as in `add_positions_op`
  int position_side;
  layer_norm positioned_norm;

  // Qwen joins a token's patches under a layer norm, and applies a matrix and GELU.
  layer_norm merger_norm;
  matrix *merger;

  // Gemma pools them as in `pool_op`, and applies an RMS norm.
  float pool_factor;
  vector *pool_center, *pool_scale;
  vector *pooled_norm;
  float pooled_epsilon;

  matrix *projection;
} vision_tower;

// The side of a token's square, in pixels.
static inline int tower_token_side(const vision_tower *self) {
  return self->patches.side * self->merge_side;
}
