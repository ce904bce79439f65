#include <png.h>

#include "image/formats/format.h"

enum { SIGNATURE_BYTES = 8, CHUNK_OVERHEAD_BYTES = 12, IHDR_BYTES = 13 };

// The orientation may follow the pixels, and libpng can't skip those, so this walks the chunks.
static status read_header(image_file file, image_header *out) {
  for (size_t at = SIGNATURE_BYTES; file.size_bytes - at >= CHUNK_OVERHEAD_BYTES;) {
    const uint8_t *type = file.bytes + at + 4;
    image_file data = {type + 4, png_get_uint_32(file.bytes + at)};
    if (data.size_bytes > file.size_bytes - at - CHUNK_OVERHEAD_BYTES) break;
    if (at == SIGNATURE_BYTES) {
      if (memcmp(type, "IHDR", 4) != 0 || data.size_bytes != IHDR_BYTES) break;
      out->width = png_get_uint_32(data.bytes);
      out->height = png_get_uint_32(data.bytes + 4);
    }
    if (!memcmp(type, "IEND", 4)) break;
    if (!memcmp(type, "eXIf", 4)) out->exif = data;
    if (!memcmp(type, "iTXt", 4) && AFTER_PREFIX(data, "XML:com.adobe.xmp\0").bytes)
      out->xmp = data;
    at += CHUNK_OVERHEAD_BYTES + data.size_bytes;
  }
  return out->width ? ok() : failure(STATUS_INVALID_ARGUMENT, "it has no valid header");
}

static void on_error(png_structp png, const char *message) {
  *(status *)png_get_error_ptr(png) = failure(STATUS_INVALID_ARGUMENT, "%s", message);
  png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message) {
  (void)png;
  (void)message;
}

static void read_bytes(png_structp png, png_bytep out, size_t size_bytes) {
  if (image_file_take(png_get_io_ptr(png), out, size_bytes) < size_bytes) png_error(png, CUT_SHORT);
}

static void read_rows(png_structp png, png_infop info, const rgb_image *out) {
  if (setjmp(png_jmpbuf(png))) return;
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);  // skips text and profiles
  png_read_info(png, info);
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_gray_to_rgb(png);
  png_set_strip_alpha(png);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  for (int pass = 0; pass < passes; pass++) {
    for (int y = 0; y < out->height; y++) png_read_row(png, rgb_image_row(out, y), NULL);
  }
}

static status decode(image_file file, const rgb_image *out) {
  status result = ok();
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &result, on_error, on_warning);
  png_infop info = png_create_info_struct(png);
  png_set_read_fn(png, &file, read_bytes);
  read_rows(png, info, out);
  png_destroy_read_struct(&png, &info, NULL);
  return result;
}

const image_format png_format = {"PNG", "\x89PNG\r\n\x1a\n", read_header, decode};
