#include "model/formats/plain.h"

#include <string.h>

#include "base/memory.h"

// A part's `source`.
typedef struct {
  matrix *stored;
  int transposed_rows;
} plain_source;

status matrix_read_floats(const matrix *weights, int index, int first_row, int row_count,
                          float *out) {
  const matrix_part *part = weights->parts;
  int columns = weights->columns;
  const int32_t *order = part->order ? part->order + (size_t)index * columns : NULL;
  uint8_t *bytes = allocate(encoding_layout_bytes(&part->encoding, columns, row_count), 1);
  planes all = encoding_lay_out(&part->encoding, columns, row_count, bytes);
  status result = part->read(part, index, first_row, row_count, all);
  float *encoded = NEW_ARRAY(float, columns);
  for (size_t row = 0; row < (size_t)row_count; row++) {
    encoding_decode_row(&part->encoding, columns,
                        encoding_skip_rows(&part->encoding, columns, all, row), encoded);
    for (int i = 0; i < columns; i++) out[row * columns + (order ? order[i] : i)] = encoded[i];
  }
  free(encoded);
  free(bytes);
  return result;
}

// Keeps the high bytes of each float, which for BF16 are all that are set.
static inline uint8_t *write_row(const float *values, size_t step, int count, size_t item_bytes,
                                 uint8_t *to) {
  for (int i = 0; i < count; i++, to += item_bytes) {
    memcpy(to, (const uint8_t *)&values[i * step] + sizeof(float) - item_bytes, item_bytes);
  }
  return to;
}

// The part is a run of tiles, each decoded whole: a transposed run of stored rows, or else one row.
static status read_plain(const matrix_part *part, int index, int first_row, int row_count,
                         planes out) {
  (void)index;
  const plain_source *source = part->source;
  const matrix *stored = source->stored;
  bool transposes = source->transposed_rows;
  int stored_rows = transposes ? source->transposed_rows : 1;
  int tile_rows = transposes ? stored->columns : 1;
  size_t step = transposes ? stored->columns : 1;
  index_range columns = part->window;
  if (!columns.count) columns.count = transposes ? stored_rows : stored->columns;

  float *tile = NEW_ARRAY(float, (size_t)stored_rows * stored->columns);
  uint8_t *to = out.bytes[PLANE_CODES];
  status result = ok();
  for (int row = first_row; row < first_row + row_count && result.code == STATUS_OK; row++) {
    if (row == first_row || row % tile_rows == 0) {
      int first = row / tile_rows * stored_rows;
      result =
          matrix_read_floats(stored, first / stored->rows, first % stored->rows, stored_rows, tile);
    }
    const float *values = tile + row % tile_rows + columns.first * step;
    to = part->encoding.code == NUMBER_BF16 ? write_row(values, step, columns.count, 2, to)
                                            : write_row(values, step, columns.count, 4, to);
  }
  free(tile);
  return result;
}

matrix *plain_matrix_create(matrix *stored, int transposed_rows) {
  int rows = stored->bank * stored->rows;
  if (transposed_rows) rows = rows / transposed_rows * stored->columns;
  encoding scheme = stored->parts->encoding;
  if (scheme.code != NUMBER_BF16) scheme = (encoding){.code = NUMBER_F32, .code_bits = 32};
  matrix *self = NEW(matrix);
  *self = (matrix){
      .name = format_string("%s", stored->name),
      .bank = 1,
      .rows = rows,
      .columns = transposed_rows ? transposed_rows : stored->columns,
      .part_count = 1,
      .parts = {{scheme, rows, .read = read_plain,
                 .source =
                     duplicate(&(plain_source){stored, transposed_rows}, sizeof(plain_source))}},
  };
  return self;
}

matrix *plain_part_origin(const matrix_part *part) {
  return part->read == read_plain ? ((const plain_source *)part->source)->stored : NULL;
}
