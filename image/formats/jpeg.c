#include <setjmp.h>
#include <stdio.h>
// libjpeg's headers need <stdio.h> first.
#include <jerror.h>
#include <jpeglib.h>

#include "base/numbers.h"
#include "image/formats/format.h"

// Encoders write about 10 progressive scans. Each costs a pass over the image, however few bytes it
// has.
enum { SCAN_LIMIT = 100 };

typedef struct {
  struct jpeg_decompress_struct jpeg;
  struct jpeg_error_mgr errors;
  struct jpeg_progress_mgr progress;
  jmp_buf escape;
  status result;
  image_header header;
} decoder;

static _Noreturn void give_up(decoder *self, const char *why) {
  self->result = failure(STATUS_INVALID_ARGUMENT, "%s", why);
  longjmp(self->escape, 1);
}

static void on_error(j_common_ptr jpeg) {
  char message[JMSG_LENGTH_MAX];
  jpeg->err->format_message(jpeg, message);
  give_up((decoder *)jpeg, message);
}

// libjpeg only warns of missing data, and paints the rest grey.
static void on_message(j_common_ptr jpeg, int level) {
  (void)level;
  int code = jpeg->err->msg_code;
  if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER) give_up((decoder *)jpeg, CUT_SHORT);
}

static void on_progress(j_common_ptr jpeg) {
  decoder *self = (decoder *)jpeg;
  if (self->jpeg.input_scan_number > SCAN_LIMIT) give_up(self, "it has over 100 scans");
}

static boolean read_metadata(j_decompress_ptr jpeg) {
  decoder *self = (decoder *)jpeg;
  const uint8_t *at = jpeg->src->next_input_byte;
  size_t left = jpeg->src->bytes_in_buffer,
         size_bytes = left < 2 ? SIZE_MAX : MAX(at[0] * 256U + at[1], 2);
  if (size_bytes > left) give_up(self, CUT_SHORT);
  image_file data = {at + 2, size_bytes - 2};
  if (!self->header.exif.bytes) self->header.exif = AFTER_PREFIX(data, EXIF_PREFIX);
  if (AFTER_PREFIX(data, "http://ns.adobe.com/xap/1.0/").bytes) self->header.xmp = data;
  jpeg->src->skip_input_data(jpeg, (long)size_bytes);
  return TRUE;
}

// CMYK to RGB. The inks are stored inverted, as Adobe's programs write them.
static void convert_inks(const uint8_t *inks, int width, uint8_t *out) {
  for (int x = 0; x < width; x++, inks += 4) {
    for (int i = 0; i < 3; i++) *out++ = (inks[i] * inks[3] + 127) / 255;
  }
}

static void read_rows(j_decompress_ptr jpeg, const rgb_image *out) {
  bool has_inks = jpeg->out_color_space == JCS_CMYK;
  if (!has_inks) jpeg->out_color_space = JCS_RGB;
  jpeg_start_decompress(jpeg);
  JSAMPARRAY inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * out->width, 1);
  for (int y = 0; y < out->height; y++) {
    JSAMPROW row = rgb_image_row(out, y);
    jpeg_read_scanlines(jpeg, has_inks ? inks : &row, 1);
    if (has_inks) convert_inks(inks[0], out->width, row);
  }
}

// Without `out`, it stops after the header.
static void try_reading(decoder *self, image_file file, const rgb_image *out) {
  if (setjmp(self->escape)) return;
  jpeg_create_decompress(&self->jpeg);
  self->jpeg.progress = &self->progress;
  jpeg_mem_src(&self->jpeg, file.bytes, file.size_bytes);
  jpeg_set_marker_processor(&self->jpeg, JPEG_APP0 + 1, read_metadata);
  jpeg_read_header(&self->jpeg, TRUE);
  self->header.width = self->jpeg.image_width;
  self->header.height = self->jpeg.image_height;
  if (out) read_rows(&self->jpeg, out);
}

static status read_file(image_file file, image_header *header, const rgb_image *out) {
  decoder self = {.progress.progress_monitor = on_progress};
  self.jpeg.err = jpeg_std_error(&self.errors);
  self.errors.error_exit = on_error;
  self.errors.emit_message = on_message;
  try_reading(&self, file, out);
  jpeg_destroy_decompress(&self.jpeg);
  *header = self.header;
  return self.result;
}

static status read_header(image_file file, image_header *out) {
  return read_file(file, out, NULL);
}

static status decode(image_file file, const rgb_image *out) {
  return read_file(file, &(image_header){0}, out);
}

const image_format jpeg_format = {"JPEG", "\xff\xd8\xff", read_header, decode};
