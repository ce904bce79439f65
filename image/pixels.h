// An image in memory.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Above a 61-megapixel camera's, and any screen's.
enum { IMAGE_PIXEL_LIMIT = 8192 * 8192, IMAGE_SIDE_LIMIT = 65535 };

typedef struct {
  int width, height;
  uint8_t *bytes;  // [height][width][red, green, blue], with no padding; released with `free`
} rgb_image;

// A black image. Spare bytes follow its last pixel, so a vector may be loaded at any pixel.
rgb_image rgb_image_create(int width, int height);

static inline uint8_t *rgb_image_row(const rgb_image *self, int y) {
  return self->bytes + (int64_t)y * self->width * 3;
}

static inline bool orientation_transposes(int orientation) {
  return orientation >= 5;
}

// Both of these replace the bytes, which `rgb_image_create` must have made.

// Turns or mirrors it as an EXIF orientation, 1 to 8, says.
void rgb_image_orient(rgb_image *self, int orientation);

// Bicubic with antialiasing, to the bit as torchvision resizes 8-bit images on a CPU.
void rgb_image_resize(rgb_image *self, int width, int height);
