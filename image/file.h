// Reads PNG, JPEG, WebP and GIF files as transformers does through Pillow: alpha and colour
// profiles are ignored, an animation is its first frame, and the EXIF orientation is applied.
//
// Any thread may call these. A failure is INVALID_ARGUMENT, and the caller names the image.
#pragma once

#include <stddef.h>

#include "base/status.h"
#include "image/pixels.h"

// Borrows its bytes.
typedef struct {
  const uint8_t *bytes;
  size_t size_bytes;
} image_file;

// The upright size, from the header alone. Refuses one past the limits of image/pixels.h.
MUST_USE status image_file_measure(image_file file, int *width, int *height);

MUST_USE status image_file_decode(image_file file, rgb_image *out);
