// The operations that images add: those around a vision tower's layers, and the one that puts its
// results among a text model's embeddings.
//
// All but the layer norm are a formula for one output element, which both backends compile.
#pragma once

#include "model/ops/formula.h"
#include "model/step/batch.h"
#include "model/weights/weights.h"

typedef struct operand operand;

// Where an operation leaves `width` numbers for each of its rows.
typedef struct {
  int rows;
  int width;
  int stride;
  float *floats;  // One of these two is NULL.
  operand *operands;
} row_output;

// How the bytes of a square of pixels become a row of numbers.
typedef struct {
  int side;     // in pixels
  bool planar;  // The order is channel, frame, row, column. Otherwise it is row, column, channel.
  int frames;   // equal copies, for a tower that also takes video
  float scale[3];
  float offset[3];
} patch_format;

// Cuts out each token's patch.
typedef struct {
  row_output to;
  const batch_token *tokens;
  const uint8_t *pixels;  // [height][image_width][red, green, blue]
  int image_width;
  patch_format format;
} cut_patches_op;

FORMULA float cut_patches_value(const cut_patches_op *op, int row, int column) {
  const patch_format *format = &op->format;
  int area = format->side * format->side;
  int channel = format->planar ? column / (area * format->frames) : column % 3;
  int pixel = format->planar ? column % area : column / 3;
  size_t y = op->tokens[row].grid_row * format->side + pixel / format->side;
  size_t x = op->tokens[row].grid_column * format->side + pixel % format->side;
  return (float)op->pixels[(y * op->image_width + x) * 3 + channel] * format->scale[channel] +
         format->offset[channel];
}

// Adds each patch's learned position to the floats of `to`. Without a `side` the table has a row
// for each column of patches, and then one for each row. With one it is a square grid, which is
// stretched bilinearly over the image, corner to corner.
typedef struct {
  row_output to;
  const batch_token *tokens;
  const float *table;
  int table_rows;
  int side;
  int patch_rows, patch_columns;
} add_positions_op;

// Where patch `index` of `count` falls on a side of the grid.
typedef struct {
  int before, after;
  float share;  // of the one after
} grid_taps;

FORMULA grid_taps grid_taps_of(int index, int count, int side) {
  float place = (float)(index * (side - 1)) / (float)(count > 1 ? count - 1 : 1);
  grid_taps taps;
  taps.before = (int)place;
  taps.after = taps.before + 1 < side ? taps.before + 1 : side - 1;
  taps.share = place - (float)taps.before;
  return taps;
}

FORMULA float add_positions_value(const add_positions_op *op, int row, int column) {
  size_t width = op->to.width;
  const float *table = op->table + column;
  float own = op->to.floats[row * width + column];
  int y = op->tokens[row].grid_row, x = op->tokens[row].grid_column;
  if (!op->side) return own + (table[x * width] + table[(op->table_rows / 2 + y) * width]);
  grid_taps down = grid_taps_of(y, op->patch_rows, op->side);
  grid_taps across = grid_taps_of(x, op->patch_columns, op->side);
  for (int i = 0; i < 2; i++) {
    const float *line = table + (i ? down.after : down.before) * width * op->side;
    own += (i ? down.share : 1 - down.share) * ((1 - across.share) * line[across.before * width] +
                                                across.share * line[across.after * width]);
  }
  return own;
}

// Copies floats or operands, clamped to [least, most].
typedef struct {
  row_output to;
  const float *floats;  // [rows][width]; one of these two is NULL
  const operand *operands;
  float least, most;
} clamp_op;

FORMULA float clamp_value(const clamp_op *op, int row, int column) {
  size_t at = (size_t)row * op->to.width + column;
#ifdef __CUDA_ARCH__  // An operand is BF16 there.
  float x =
      op->floats ? op->floats[at] : __uint_as_float(((const uint16_t *)op->operands)[at] << 16);
#else
  float x = op->floats ? op->floats[at] : ((const float *)op->operands)[at];
#endif
  return x < op->least ? op->least : x > op->most ? op->most : x;  // A NaN passes.
}

// to[row] = (factor * the sum of its `count` consecutive rows of `from` - center) * scale
typedef struct {
  row_output to;
  const float *from;
  int count;
  float factor;
  const float *center;  // NULL, or both are [width]
  const float *scale;
} pool_op;

FORMULA float pool_value(const pool_op *op, int row, int column) {
  float sum = 0;
  for (size_t i = (size_t)row * op->count; i < (size_t)(row + 1) * op->count; i++) {
    sum += op->from[i * op->to.width + column];
  }
  sum *= op->factor;
  return op->center ? (sum - op->center[column]) * op->scale[column] : sum;
}

// Replaces the floats of each token that stands for a part of an image.
typedef struct {
  row_output to;
  const batch_token *tokens;
  const float *encoded;  // [rows of the image cache][width]
} embed_images_op;

FORMULA float embed_images_value(const embed_images_op *op, int row, int column) {
  size_t width = op->to.width, image_row = op->tokens[row].image_row;
  return image_row ? op->encoded[(image_row - 1) * width + column]
                   : op->to.floats[row * width + column];
}

// Those above, each of which has a NAME_value.
#define FOR_EACH_FORMULA_OP(X)    \
  X(CUT_PATCHES, cut_patches)     \
  X(ADD_POSITIONS, add_positions) \
  X(CLAMP, clamp)                 \
  X(POOL, pool)                   \
  X(EMBED_IMAGES, embed_images)

// to = (from - mean) / sqrt(variance + epsilon) * weight + bias, for each row. It may be in place.
typedef struct {
  row_output to;
  const float *from;  // [rows][width]
  float epsilon;
  const float *weight;
  const float *bias;
} layer_norm_op;
