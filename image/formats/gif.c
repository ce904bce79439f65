#include <gif_lib.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "image/formats/format.h"

enum { COLOUR_LIMIT = 256 };

typedef struct {
  image_file rest;
  GifFileType *gif;
  int background;  // the palette index around the first frame: its transparent one, or else 0
} decoder;

static int read_bytes(GifFileType *gif, GifByteType *out, int size_bytes) {
  return (int)image_file_take(&((decoder *)gif->UserData)->rest, out, size_bytes);
}

static status fault_of(const decoder *self, int code) {
  const char *message = self->rest.size_bytes ? GifErrorString(code) : CUT_SHORT;
  return failure(STATUS_INVALID_ARGUMENT, "%s", message ? message : "it has no frame");
}

static bool read_extension(decoder *self) {
  int code;
  GifByteType *block;
  if (!DGifGetExtension(self->gif, &code, &block)) return false;
  GraphicsControlBlock control;
  if (code == GRAPHICS_EXT_FUNC_CODE && block &&
      DGifExtensionToGCB(block[0], block + 1, &control)) {
    self->background = MAX(control.TransparentColor, 0);
  }
  while (block) {
    if (!DGifGetExtensionNext(self->gif, &block)) return false;
  }
  return true;
}

static status find_first_frame(decoder *self) {
  int code;
  self->gif = DGifOpen(self, read_bytes, &code);
  if (!self->gif) return fault_of(self, code);
  GifRecordType type;
  while (DGifGetRecordType(self->gif, &type)) {
    if (type == IMAGE_DESC_RECORD_TYPE && DGifGetImageHeader(self->gif)) return ok();
    if (type != EXTENSION_RECORD_TYPE || !read_extension(self)) break;
  }
  return fault_of(self, self->gif->Error);
}

// A frame that passes the screen's edge widens it.
static status read_header(image_file file, image_header *out) {
  decoder self = {.rest = file};
  status result = find_first_frame(&self);
  if (result.code == STATUS_OK) {
    const GifImageDesc *frame = &self.gif->Image;
    out->width = MAX(self.gif->SWidth, frame->Left + frame->Width);
    out->height = MAX(self.gif->SHeight, frame->Top + frame->Height);
  }
  DGifCloseFile(self.gif, NULL);
  return result;
}

// A file with no palette is grey.
static void read_palette(const GifFileType *gif, GifColorType *out) {
  const ColorMapObject *given = gif->Image.ColorMap ? gif->Image.ColorMap : gif->SColorMap;
  for (int i = 0; i < COLOUR_LIMIT; i++) {
    out[i] = !given                  ? (GifColorType){i, i, i}
             : i < given->ColorCount ? given->Colors[i]
                                     : (GifColorType){0};
  }
}

static bool draw(const decoder *self, GifPixelType *line, const rgb_image *out) {
  typedef struct {
    int first, step;
  } row_pass;
  static const row_pass plain[] = {{0, 1}, {0}},
                        interlaced[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}, {0}};
  const GifImageDesc *frame = &self->gif->Image;
  GifColorType palette[COLOUR_LIMIT], *canvas = (GifColorType *)out->bytes;
  read_palette(self->gif, palette);
  for (int i = 0; i < out->width * out->height; i++) canvas[i] = palette[self->background];
  for (const row_pass *pass = frame->Interlace ? interlaced : plain; pass->step; pass++) {
    for (int y = pass->first; y < frame->Height; y += pass->step) {
      if (!DGifGetLine(self->gif, line, frame->Width)) return false;
      GifColorType *row = (GifColorType *)rgb_image_row(out, frame->Top + y) + frame->Left;
      for (int x = 0; x < frame->Width; x++) row[x] = palette[line[x]];
    }
  }
  return true;
}

static status decode(image_file file, const rgb_image *out) {
  decoder self = {.rest = file};
  GifPixelType *line = NEW_ARRAY(GifPixelType, out->width);
  status result = find_first_frame(&self);
  if (result.code == STATUS_OK && !draw(&self, line, out)) {
    result = fault_of(&self, self.gif->Error);
  }
  free(line);
  DGifCloseFile(self.gif, NULL);
  return result;
}

const image_format gif_format = {"GIF", "GIF8?a", read_header, decode};
