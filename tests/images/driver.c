// Runs image/ for the tests, and times it.
//
//     driver decode FILE...         writes FILE.rgb and prints "WIDTH HEIGHT", or prints an error
//     driver prepare MODEL FILE...  the same, resized by MODEL's processor
//     driver time MODEL FILE...     prints the least CPU times of decoding and of resizing
//     driver mutate COUNT FILE...   decodes COUNT damaged copies of each
#include <endian.h>
#include <libdeflate.h>
#include <stdio.h>
#include <time.h>

#include "image/file.h"
#include "image/processor.h"
#include "tests/support/damage.h"

static status resize(const image_processor *processor, rgb_image *image) {
  image_grid grid;
  TRY(image_grid_of(processor, image->width, image->height, &grid));
  int side = image_token_side(processor);
  rgb_image_resize(image, grid.columns * side, grid.rows * side);
  return ok();
}

static status prepare(const image_processor *processor, image_file file, rgb_image *out) {
  int width, height;
  TRY(image_file_measure(file, &width, &height));
  TRY(image_file_decode(file, out));
  if (out->width != width || out->height != height) abort();
  return processor->sizing ? resize(processor, out) : ok();
}

static void convert(const image_processor *processor, image_file file, const char *path) {
  rgb_image image = {0};
  status result = prepare(processor, file, &image);
  if (result.code == STATUS_OK) {
    char *name = format_string("%s.rgb", path);
    FILE *out = fopen(name, "wb");
    if (!out) abort();
    fwrite(image.bytes, 3L * image.width, image.height, out);
    fclose(out);
    free(name);
    printf("%d %d\n", image.width, image.height);
  } else {
    puts(result.message);
  }
  free(image.bytes);
}

static double cpu_seconds(void) {
  return (double)clock() / CLOCKS_PER_SEC;
}

static void time_stages(const image_processor *processor, image_file file, const char *path) {
  double decoding = 1e9, resizing = 1e9;
  for (int round = 0; round < 10; round++) {
    rgb_image image;
    double start = cpu_seconds();
    if (image_file_decode(file, &image).code) abort();
    double decoded = cpu_seconds();
    if (resize(processor, &image).code) abort();
    double resized = cpu_seconds();
    decoding = MIN(decoding, decoded - start);
    resizing = MIN(resizing, resized - decoded);
    free(image.bytes);
  }
  printf("%s: %zu kB, decoding %.1f ms, resizing %.1f ms\n", basename(path), file.size_bytes / 1000,
         1e3 * decoding, 1e3 * resizing);
}

// Gives each chunk of a PNG file its right CRC, so that damage gets past that check.
static void repair_checksums(uint8_t *bytes, size_t size) {
  for (size_t at = 8; at + 12 <= size;) {
    uint32_t length;
    memcpy(&length, bytes + at, sizeof length);
    size_t type = at + 4;
    at = type + 4 + be32toh(length);
    if (at + 4 > size) return;
    uint32_t crc = htobe32(libdeflate_crc32(0, bytes + type, at - type));
    memcpy(bytes + at, &crc, sizeof crc);
    at += sizeof crc;
  }
}

// Prints how many of the copies were decoded.
static void decode_mutants(image_file file, int count) {
  enum { PIXEL_LIMIT = 1 << 18 };  // Larger ones only take longer.
  uint64_t seed = file.size_bytes;
  int decoded = 0;
  for (int i = 0; i < count; i++) {
    int size = (int)file.size_bytes, width = 0, height = 0;
    if (i % 8 == 0) size = 1 + random_below(&seed, size);
    uint8_t *bytes = memcpy(allocate(size, 1), file.bytes, size);
    for (int left = random_below(&seed, 4); left >= 0; left--) {
      mutate(bytes, random_below(&seed, 2) ? size : MIN(size, 96), &seed);
    }
    if (file.bytes[1] == 'P') repair_checksums(bytes, size);
    image_file mutant = {bytes, size};
    rgb_image image = {0};
    if (!image_file_measure(mutant, &width, &height).code && width * height <= PIXEL_LIMIT &&
        !prepare(&(image_processor){0}, mutant, &image).code) {
      rgb_image_resize(&image, 1 + random_below(&seed, 40), 1 + random_below(&seed, 40));
      decoded++;
    }
    free(image.bytes);
    free(bytes);
  }
  printf("%d\n", decoded);
}

static status read_processor(const char *path, image_processor *out) {
  checkpoint *model;
  TRY(checkpoint_open(path, &model));
  status result = image_processor_read(model, NULL, 0, out);
  checkpoint_close(model);
  return result;
}

static status run(const char *command, char **arguments) {
  image_processor processor = {0};
  int count = 0;
  if (!strcmp(command, "mutate")) {
    count = (int)strtol(*arguments++, NULL, 10);
  } else if (strcmp(command, "decode") != 0) {
    TRY(read_processor(*arguments++, &processor));
  }
  for (; *arguments; arguments++) {
    mapped_file mapped;
    TRY(file_map(*arguments, &mapped));
    image_file file = {mapped.bytes, mapped.size_bytes};
    if (count) {
      decode_mutants(file, count);
    } else {
      (strcmp(command, "time") ? convert : time_stages)(&processor, file, *arguments);
    }
    file_unmap(&mapped);
  }
  return ok();
}

int main(int argc, char **argv) {
  status result =
      argc < 3 ? failure(STATUS_INVALID_ARGUMENT, "too few arguments") : run(argv[1], argv + 2);
  fputs(result.message, stderr);
  return result.code != STATUS_OK;
}
