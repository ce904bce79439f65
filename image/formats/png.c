#include <libdeflate.h>
#include <png.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "image/formats/format.h"

enum { SIGNATURE_BYTES = 8, IHDR_BYTES = 13 };
enum { LENGTH_BYTES = 4, TYPE_BYTES = 4, CRC_BYTES = 4 };  // around a chunk's data

typedef struct {
  const uint8_t *type;  // NULL before the first chunk
  image_file data;
} png_chunk;

// Moves on to the next chunk, unless the file has no further whole one.
static bool next_chunk(image_file file, png_chunk *chunk) {
  enum { OVERHEAD_BYTES = LENGTH_BYTES + TYPE_BYTES + CRC_BYTES };
  const uint8_t *start = chunk->type ? chunk->data.bytes + chunk->data.size_bytes + CRC_BYTES
                                     : file.bytes + SIGNATURE_BYTES;
  size_t left = file.bytes + file.size_bytes - start;
  if (left < OVERHEAD_BYTES || png_get_uint_32(start) > left - OVERHEAD_BYTES) return false;
  *chunk = (png_chunk){start + LENGTH_BYTES,
                       {start + LENGTH_BYTES + TYPE_BYTES, png_get_uint_32(start)}};
  return true;
}

static bool has_type(png_chunk chunk, const char *type) {
  return !memcmp(chunk.type, type, TYPE_BYTES);
}

// The orientation may follow the pixels, and libpng can't skip those, so this walks the chunks.
static status read_header(image_file file, image_header *out) {
  png_chunk chunk = {0};
  if (!next_chunk(file, &chunk) || !has_type(chunk, "IHDR") ||
      chunk.data.size_bytes != IHDR_BYTES) {
    return failure(STATUS_INVALID_ARGUMENT, "it has no valid header");
  }
  out->width = png_get_uint_32(chunk.data.bytes);
  out->height = png_get_uint_32(chunk.data.bytes + 4);
  while (next_chunk(file, &chunk) && !has_type(chunk, "IEND")) {
    if (has_type(chunk, "eXIf")) out->exif = chunk.data;
    if (has_type(chunk, "iTXt") && AFTER_PREFIX(chunk.data, "XML:com.adobe.xmp\0").bytes) {
      out->xmp = chunk.data;
    }
  }
  return ok();
}

// ---- Inflating
//
// Most of libpng's time for a screenshot goes to zlib, and libdeflate is several times as fast. So
// libpng gets a copy of the file in which the pixels are no longer compressed.

enum { ZLIB_HEADER_BYTES = 2, ADLER_BYTES = 4, BLOCK_HEADER_BYTES = 5, BLOCK_BYTES = UINT16_MAX };

typedef ARRAY(uint8_t) byte_array;

// Joins the IDAT chunks' data. Returns the first one's offset in the file, or 0 if there is none or
// a CRC is wrong.
static size_t join_pixel_chunks(image_file file, byte_array *out) {
  size_t first = 0;
  for (png_chunk chunk = {0}; next_chunk(file, &chunk) && (!first || has_type(chunk, "IDAT"));) {
    uint32_t crc = libdeflate_crc32(0, chunk.type, TYPE_BYTES + chunk.data.size_bytes);
    if (crc != png_get_uint_32(chunk.data.bytes + chunk.data.size_bytes)) return 0;
    if (!has_type(chunk, "IDAT")) continue;
    if (!first) first = chunk.type - LENGTH_BYTES - file.bytes;
    ARRAY_APPEND(out, chunk.data.bytes, chunk.data.size_bytes);
  }
  return first;
}

// Writes deflate's stored blocks (RFC 1951, 3.2.4), and returns their end. They may overwrite what
// they have taken of `rows`.
static uint8_t *store_blocks(uint8_t *to, const uint8_t *rows, size_t size_bytes) {
  for (size_t count; size_bytes; rows += count, size_bytes -= count) {
    count = MIN(size_bytes, BLOCK_BYTES);
    uint8_t header[BLOCK_HEADER_BYTES] = {count == size_bytes, count, count >> 8, ~count,
                                          ~count >> 8};
    to = mempcpy(to, header, sizeof header);
    to = (uint8_t *)memmove(to, rows, count) + count;
  }
  return to;
}

// The copy ends with one IDAT chunk, whose CRC is not set. There is none if the file is damaged, or
// if its rows take over `limit_bytes`.
static image_file uncompressed_copy(image_file file, size_t limit_bytes) {
  byte_array stream = {0};
  size_t head_bytes = join_pixel_chunks(file, &stream), used_bytes, rows_bytes;
  size_t data_at = head_bytes + LENGTH_BYTES + TYPE_BYTES;
  size_t rows_at =
      data_at + ZLIB_HEADER_BYTES + BLOCK_HEADER_BYTES * DIVIDE_UP(limit_bytes, BLOCK_BYTES);
  uint8_t *copy = allocate(rows_at + limit_bytes + ADLER_BYTES + CRC_BYTES, 1), *end = NULL;
  struct libdeflate_decompressor *inflater = libdeflate_alloc_decompressor();
  if (head_bytes && stream.count &&
      libdeflate_zlib_decompress_ex(inflater, stream.items, stream.count, copy + rows_at,
                                    limit_bytes, &used_bytes, &rows_bytes) == LIBDEFLATE_SUCCESS) {
    end = mempcpy(mempcpy(copy, file.bytes, data_at), stream.items, ZLIB_HEADER_BYTES);
    end = store_blocks(end, copy + rows_at, rows_bytes);
    end = mempcpy(end, stream.items + used_bytes - ADLER_BYTES, ADLER_BYTES);
    png_save_uint_32(copy + head_bytes, end - (copy + data_at));
  }
  libdeflate_free_decompressor(inflater);
  free(stream.items);
  if (end) return (image_file){copy, end + CRC_BYTES - copy};
  free(copy);
  return (image_file){0};
}

// ---- libpng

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

// The uncompressed copy has room for four bytes a pixel, which is enough for all but 16-bit colour.
// Without a copy, libpng inflates the file itself, row by row, and names any damage.
static status decode(image_file file, const rgb_image *out) {
  image_file copy = uncompressed_copy(file, (4 * (size_t)out->width + 1) * out->height);
  status result = ok();
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &result, on_error, on_warning);
  png_infop info = png_create_info_struct(png);
  if (copy.bytes) {
    file = copy;
    png_set_crc_action(png, PNG_CRC_QUIET_USE, PNG_CRC_QUIET_USE);  // The file's were checked.
  }
  png_set_read_fn(png, &file, read_bytes);
  read_rows(png, info, out);
  png_destroy_read_struct(&png, &info, NULL);
  free((void *)copy.bytes);
  return result;
}

const image_format png_format = {"PNG", "\x89PNG\r\n\x1a\n", read_header, decode};
