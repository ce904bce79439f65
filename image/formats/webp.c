#include <webp/decode.h>
#include <webp/demux.h>

#include "image/formats/format.h"

static status open_file(image_file file, WebPDemuxer **out) {
  *out = WebPDemux(&(WebPData){file.bytes, file.size_bytes});
  return *out ? ok() : failure(STATUS_INVALID_ARGUMENT, CUT_SHORT ", or its chunks are malformed");
}

static image_file chunk_of(const WebPDemuxer *chunks, const char *name) {
  WebPChunkIterator found;
  if (!WebPDemuxGetChunk(chunks, name, 1, &found)) return (image_file){0};
  return (image_file){found.chunk.bytes, found.chunk.size};
}

static status read_header(image_file file, image_header *out) {
  WebPDemuxer *chunks;
  TRY(open_file(file, &chunks));
  *out = (image_header){WebPDemuxGetI(chunks, WEBP_FF_CANVAS_WIDTH),
                        WebPDemuxGetI(chunks, WEBP_FF_CANVAS_HEIGHT), chunk_of(chunks, "EXIF"),
                        chunk_of(chunks, "XMP ")};
  WebPDemuxDelete(chunks);
  return ok();
}

// The demuxer has checked that the frame lies within the canvas, whose rest stays black.
static bool draw(const WebPIterator *frame, const rgb_image *canvas) {
  uint8_t *corner = rgb_image_row(canvas, frame->y_offset) + 3L * frame->x_offset;
  return WebPDecodeRGBInto(frame->fragment.bytes, frame->fragment.size, corner,
                           rgb_image_row(canvas, canvas->height) - corner, 3 * canvas->width);
}

static status decode(image_file file, const rgb_image *out) {
  WebPDemuxer *chunks;
  TRY(open_file(file, &chunks));
  WebPIterator frame;
  bool is_drawn = WebPDemuxGetFrame(chunks, 1, &frame) && draw(&frame, out);
  WebPDemuxDelete(chunks);
  return is_drawn ? ok() : failure(STATUS_INVALID_ARGUMENT, "its pixels are malformed");
}

const image_format webp_format = {"WebP", "RIFF????WEBP", read_header, decode};
