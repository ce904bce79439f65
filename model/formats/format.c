#include "model/formats/format.h"

#include <string.h>

#include "base/numbers.h"

const char *codes_name(const module *from) {
  return module_choose(from,
                       (const char *[]){"weight", "weight_packed", "qweight", "blocks", NULL});
}

const char *scales_name(const module *from) {
  return module_choose(
      from, (const char *[]){"weight_scale", "weight_scale_inv", "scales", "scale", NULL});
}

status take_codes(const module *from, unsigned kinds, int bits, stored_matrix *out) {
  const char *name = codes_name(from);
  const tensor *codes = module_find(from, name);
  int item_bits = codes ? codes->type->block_bytes * 8 : bits;
  if (from->columns * bits % item_bits) {
    return tensor_context(codes,
                          failure(STATUS_UNIMPLEMENTED, "rows of %d %d-bit codes end inside a word",
                                  from->columns, bits));
  }
  out->encoding.code_bits = bits;
  return module_take(from, name, kinds, (extent){from->rows, from->columns * bits / item_bits},
                     &out->codes);
}

static void lower_row_scales(const stored_matrix *self, int first_row, int row_count,
                             uint8_t *out) {
  const grid *stored = &self->row_scales;
  float scale = 1;
  for (int i = 0; i < row_count; i++) {
    bool varies = stored->size.rows > 1;
    if (stored->from && (varies || i == 0)) {
      scale = grid_value(stored, varies ? first_row + i : 0, 0);
      if (self->row_scales_divide) scale = 1 / scale;
    }
    memcpy(out + i * sizeof scale, &scale, sizeof scale);
  }
}

void lower_scales(const stored_matrix *self, int first_row, int row_count, planes out) {
  if (self->block_rows > 1) {
    size_t row_bytes = encoding_plane_bytes(&self->encoding, PLANE_SCALES, self->columns);
    for (int i = 0; i < row_count; i++) {
      grid_copy_rows(&self->scales, (first_row + i) / self->block_rows, 1,
                     out.bytes[PLANE_SCALES] + i * row_bytes);
    }
  } else if (self->scales.from) {
    grid_copy_rows(&self->scales, first_row, row_count, out.bytes[PLANE_SCALES]);
  }
  if (self->offsets.from)
    grid_copy_rows(&self->offsets, first_row, row_count, out.bytes[PLANE_OFFSETS]);
  if (self->encoding.code_bits <= 8)
    lower_row_scales(self, first_row, row_count, out.bytes[PLANE_ROW_SCALES]);
}

void lower_by_copying(const stored_matrix *self, int first_row, int row_count, planes out) {
  grid_copy_rows(&self->codes, first_row, row_count, out.bytes[PLANE_CODES]);
  lower_scales(self, first_row, row_count, out);
}
