// The interface of an image format. Each is a file in this folder that wraps the format's usual
// library.
#pragma once

#include <string.h>

#include "image/file.h"

// It borrows from the file.
typedef struct {
  int64_t width, height;  // as stored
  image_file exif, xmp;   // empty if there is none
} image_header;

typedef struct {
  const char *name;
  const char *signature;  // at the file's start; '?' is any byte
  // `out` starts zeroed. It takes no memory in proportion to the size that the file claims.
  status (*read_header)(image_file file, image_header *out);
  // `out` has the header's size. It may be written after a failure too.
  status (*decode)(image_file file, const rgb_image *out);
} image_format;

extern const image_format png_format, jpeg_format, webp_format, gif_format;

#define CUT_SHORT "it is cut short"

// Takes up to `size_bytes` from the start of `rest`, and returns how many there were.
static inline size_t image_file_take(image_file *rest, void *out, size_t size_bytes) {
  if (size_bytes > rest->size_bytes) size_bytes = rest->size_bytes;
  memcpy(out, rest->bytes, size_bytes);
  *rest = (image_file){rest->bytes + size_bytes, rest->size_bytes - size_bytes};
  return size_bytes;
}

// What follows `prefix`, if `part` starts with it. Otherwise the bytes are NULL.
#define AFTER_PREFIX(part, prefix) after_prefix(part, prefix, sizeof(prefix) - 1)

static inline image_file after_prefix(image_file part, const char *prefix, size_t size_bytes) {
  if (part.size_bytes < size_bytes || memcmp(part.bytes, prefix, size_bytes) != 0) {
    return (image_file){0};
  }
  return (image_file){part.bytes + size_bytes, part.size_bytes - size_bytes};
}

#define EXIF_PREFIX "Exif\0\0"
