#include "image/processor.h"

#include <math.h>

#include "base/numbers.h"

enum { ASPECT_LIMIT = 200 };

// The next two functions follow transformers' arithmetic in its exact order, as a rounding can
// decide the size.

static image_grid fill_grid(const image_processor *self, int width, int height) {
  int side = image_token_side(self), limit = image_token_limit(self);
  double factor = sqrt(self->max_pixels / ((double)width * height));
  image_grid grid = {(int)(factor * height / side), (int)(factor * width / side)};
  if (!grid.rows) return (image_grid){1, MIN(width / height, limit)};
  if (!grid.columns) return (image_grid){MIN(height / width, limit), 1};
  return grid;
}

static image_grid round_grid(const image_processor *self, int width, int height) {
  double side = image_token_side(self), area = (double)width * height;
  image_grid grid = {(int)nearbyint(height / side), (int)nearbyint(width / side)};
  double rounded_area = grid.rows * side * grid.columns * side;
  if (rounded_area > self->max_pixels) {
    double shrink = sqrt(area / self->max_pixels);
    return (image_grid){(int)fmax(1, height / shrink / side), (int)fmax(1, width / shrink / side)};
  }
  if (rounded_area >= self->min_pixels) return grid;
  double growth = sqrt(self->min_pixels / area);
  return (image_grid){(int)ceil(height * growth / side), (int)ceil(width * growth / side)};
}

status image_grid_of(const image_processor *self, int width, int height, image_grid *out) {
  bool fills = self->sizing == SIZING_FILL;
  if (!fills && MAX(width, height) > ASPECT_LIMIT * MIN(width, height)) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "it is %d by %d pixels, and this model takes no side over %d times the other",
                   width, height, ASPECT_LIMIT);
  }
  *out = (fills ? fill_grid : round_grid)(self, width, height);
  if ((int64_t)out->rows * out->columns <= image_token_limit(self)) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "at %d by %d pixels, it does not fit in %d tokens", width,
                 height, image_token_limit(self));
}
