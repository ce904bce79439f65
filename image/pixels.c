#include "image/pixels.h"

#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

enum { SPARE_BYTES = 32, STRIP_WIDTH = 64 };

rgb_image rgb_image_create(int width, int height) {
  return (rgb_image){width, height, allocate((size_t)width * height * 3 + SPARE_BYTES, 1)};
}

void rgb_image_orient(rgb_image *self, int orientation) {
  if (orientation == 1) return;
  bool transposes = orientation_transposes(orientation);
  bool starts_right = orientation == 2 || orientation == 3 || orientation >= 7;
  bool starts_low = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const uint8_t *corner = rgb_image_row(self, starts_low ? self->height - 1 : 0) +
                          (starts_right ? 3 * (self->width - 1) : 0);
  ptrdiff_t along = starts_right ? -3 : 3, down = (starts_low ? -3L : 3L) * self->width;
  ptrdiff_t x_step = transposes ? down : along, y_step = transposes ? along : down;
  rgb_image upright = transposes ? rgb_image_create(self->height, self->width)
                                 : rgb_image_create(self->width, self->height);
  // In strips, so that what a transposition reads stays in the cache.
  for (int left = 0; left < upright.width; left += STRIP_WIDTH) {
    for (int y = 0; y < upright.height; y++) {
      uint8_t *row = rgb_image_row(&upright, y);
      for (ptrdiff_t x = left; x < MIN(left + STRIP_WIDTH, upright.width); x++) {
        memcpy(row + 3 * x, corner + x * x_step + y * y_step, 3);
      }
    }
  }
  free(self->bytes);
  *self = upright;
}
