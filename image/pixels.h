// An image in memory.
#pragma once

#include <stdint.h>

typedef struct {
  int width, height;
  uint8_t *bytes;  // [height][width][red, green, blue], with no padding; released with `free`
} rgb_image;
