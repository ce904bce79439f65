#include "tests/model/read_model.h"

#include "base/numbers.h"

enum { PIECE_ROWS = 37 };  // so that reads start inside words, blocks and heads

static void write_row(const matrix_part *part, int index, int columns, planes row, FILE *out) {
  float *encoded = NEW_ARRAY(float, columns);
  float *weights = NEW_ARRAY(float, columns);
  encoding_decode_row(&part->encoding, columns, row, encoded);
  for (int j = 0; j < columns; j++)
    weights[part->order ? part->order[index * columns + j] : j] = encoded[j];
  fwrite(weights, sizeof(float), columns, out);
  free(encoded);
  free(weights);
}

static status read_part(const matrix *whole, const matrix_part *part, FILE *out) {
  const encoding *scheme = &part->encoding;
  int columns = whole->columns;
  uint8_t *buffer = allocate(1, encoding_layout_bytes(scheme, columns, PIECE_ROWS));
  planes piece = encoding_lay_out(scheme, columns, PIECE_ROWS, buffer);
  status result = ok();
  for (int index = 0; index < whole->bank; index++) {
    for (int first = 0; first < part->rows && result.code == STATUS_OK; first += PIECE_ROWS) {
      int count = MIN(PIECE_ROWS, part->rows - first);
      result = part->read(part, index, first, count, piece);
      for (int i = 0; out && i < count; i++) {
        write_row(part, index, columns, encoding_skip_rows(scheme, columns, piece, i), out);
      }
    }
  }
  free(buffer);
  return result;
}

status read_model(const model_description *shape, FILE *out) {
  for (int i = 0; i < shape->matrix_count; i++) {
    const matrix *whole = shape->matrices[i];
    for (int j = 0; j < whole->part_count; j++) TRY(read_part(whole, &whole->parts[j], out));
  }
  return ok();
}
