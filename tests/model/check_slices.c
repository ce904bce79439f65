#include "tests/model/check_slices.h"

#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "model/weights/slice.h"

enum { FIRST_ROW = 3, ROWS = 11 };

// Of the last member. The caller frees `out`.
static status decode_rows(const matrix *weights, int part, int first_row, float **out) {
  const matrix_part *from = &weights->parts[part];
  int columns = weights->columns;
  uint8_t *buffer = allocate(1, encoding_layout_bytes(&from->encoding, columns, ROWS));
  planes rows = encoding_lay_out(&from->encoding, columns, ROWS, buffer);
  status result = from->read(from, weights->bank - 1, first_row, ROWS, rows);
  *out = NEW_ARRAY(float, ROWS *columns);
  for (int i = 0; i < ROWS; i++) {
    planes row = encoding_skip_rows(&from->encoding, columns, rows, i);
    encoding_decode_row(&from->encoding, columns, row, *out + i * columns);
  }
  free(buffer);
  return result;
}

static status check_slice(const matrix *whole, int part, index_range columns) {
  slice_bounds bounds = {.bank_range = {whole->bank - 1, 1}, .columns = columns};
  bounds.rows[part] = (index_range){FIRST_ROW, ROWS};
  matrix *slice = slice_create(whole, bounds);
  float *expected, *found = NULL;
  status result = decode_rows(whole, part, FIRST_ROW, &expected);
  if (result.code == STATUS_OK) result = decode_rows(slice, part, 0, &found);
  for (int i = 0; i < ROWS && result.code == STATUS_OK; i++) {
    const float *row = expected + i * whole->columns + columns.first;
    if (memcmp(found + i * columns.count, row, columns.count * sizeof *row) == 0) continue;
    result = failure(STATUS_INTERNAL, "%s: the slice from column %d differs", whole->name,
                     columns.first);
  }
  if (slice->parts[part].activations != whole->parts[part].activations) {
    result = failure(STATUS_INTERNAL, "%s: the slice's activations differ", whole->name);
  }
  free(expected);
  free(found);
  slice_destroy(slice);
  return result;
}

status check_slices(const model_description *shape) {
  for (int i = 0; i < shape->matrix_count; i++) {
    const matrix *whole = shape->matrices[i];
    int unit = slice_column_unit(whole);
    for (int part = 0; part < whole->part_count; part++) {
      if (whole->parts[part].rows < FIRST_ROW + ROWS) continue;
      for (int first = 0; first < whole->columns; first += unit) {
        TRY(check_slice(whole, part, (index_range){first, MIN(2 * unit, whole->columns - first)}));
      }
    }
  }
  return ok();
}
