#include "image/file.h"

#include <libexif/exif-data.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "image/formats/format.h"

// As in a JPEG file's segment. libexif reads no further.
enum { EXIF_LIMIT_BYTES = 64 << 10 };

static const image_format *const formats[] = {&png_format, &jpeg_format, &webp_format, &gif_format};

static bool has_signature(image_file file, const char *signature) {
  for (size_t i = 0; signature[i]; i++) {
    if (i == file.size_bytes) return false;
    if (signature[i] != '?' && (uint8_t)signature[i] != file.bytes[i]) return false;
  }
  return true;
}

// 0 if there is none.
static int exif_orientation(image_file exif) {
  if (!exif.size_bytes) return 0;
  ARRAY(uint8_t) whole = {0};
  if (!AFTER_PREFIX(exif, EXIF_PREFIX).bytes) {
    ARRAY_APPEND(&whole, EXIF_PREFIX, sizeof EXIF_PREFIX - 1);
  }
  ARRAY_APPEND(&whole, exif.bytes, MIN(exif.size_bytes, EXIF_LIMIT_BYTES));
  ExifData *data = exif_data_new();
  exif_data_unset_option(data, EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);  // which would add tags
  exif_data_load_data(data, whole.items, whole.count);
  const ExifEntry *entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  ExifByteOrder order = exif_data_get_byte_order(data);
  int orientation = 0;
  if (entry && entry->format == EXIF_FORMAT_SHORT) orientation = exif_get_short(entry->data, order);
  if (entry && entry->format == EXIF_FORMAT_LONG) {
    orientation = (int)exif_get_long(entry->data, order);
  }
  exif_data_unref(data);
  free(whole.items);
  return orientation;
}

// As an attribute or an element. 0 if there is none.
static int xmp_orientation(image_file xmp) {
  static const char *const openings[] = {"tiff:Orientation=\"", "tiff:Orientation>"};
  for (size_t i = 0; i < COUNT_OF(openings) && xmp.size_bytes; i++) {
    const uint8_t *found = memmem(xmp.bytes, xmp.size_bytes - 1, openings[i], strlen(openings[i]));
    if (found) return found[strlen(openings[i])] - '0';
  }
  return 0;
}

typedef struct {
  const image_format *format;
  int width, height;  // as stored
  int orientation;
} opened_file;

static status name_damage(const image_format *format, status result) {
  return with_context(result, "the %s file is damaged", format->name);
}

static status open_file(image_file file, opened_file *out) {
  const image_format *format = NULL;
  for (size_t i = 0; i < COUNT_OF(formats); i++) {
    if (has_signature(file, formats[i]->signature)) format = formats[i];
  }
  if (!format) return failure(STATUS_INVALID_ARGUMENT, "it is not a PNG, JPEG, WebP or GIF file");
  image_header header = {0};
  TRY(name_damage(format, format->read_header(file, &header)));
  if (!header.width || !header.height) return failure(STATUS_INVALID_ARGUMENT, "it has no pixels");
  if (MAX(header.width, header.height) > IMAGE_SIDE_LIMIT ||
      header.width * header.height > IMAGE_PIXEL_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "it is %ld by %ld pixels, and the limits are %d pixels in all and %d on a side",
                   header.width, header.height, IMAGE_PIXEL_LIMIT, IMAGE_SIDE_LIMIT);
  }
  int orientation = exif_orientation(header.exif);
  if (!orientation) orientation = xmp_orientation(header.xmp);
  *out = (opened_file){format, (int)header.width, (int)header.height,
                       orientation >= 1 && orientation <= 8 ? orientation : 1};
  return ok();
}

status image_file_measure(image_file file, int *width, int *height) {
  opened_file opened = {0};
  TRY(open_file(file, &opened));
  bool is_turned = orientation_transposes(opened.orientation);
  *width = is_turned ? opened.height : opened.width;
  *height = is_turned ? opened.width : opened.height;
  return ok();
}

status image_file_decode(image_file file, rgb_image *out) {
  opened_file opened = {0};
  TRY(open_file(file, &opened));
  rgb_image stored = rgb_image_create(opened.width, opened.height);
  status result = opened.format->decode(file, &stored);
  if (result.code != STATUS_OK) {
    free(stored.bytes);
    return name_damage(opened.format, result);
  }
  rgb_image_orient(&stored, opened.orientation);
  *out = stored;
  return ok();
}
