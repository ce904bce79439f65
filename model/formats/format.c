#include "model/formats/format.h"

#include <string.h>

#include "base/numbers.h"

const char *codes_name(const module *from) {
  return module_choose(from,
                       (const char *[]){"weight", "weight_packed", "qweight", "blocks", NULL});
}

const char *scales_name(const module *from) {
  bool is_mlx = tensor_is(module_find(from, "weight"), KIND(U32));
  if (is_mlx || module_find(from, "blocks") || module_find(from, "qweight")) return "scales";
  return module_choose(from, (const char *[]){"weight_scale", "weight_scale_inv", "scale", NULL});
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

static extent count_blocks(const module *from, extent block) {
  return (extent){DIVIDE_UP(from->rows, block.rows), DIVIDE_UP(from->columns, block.columns)};
}

// The shape of the block of weights that shares each scale, given the shape of the scales. If no
// candidate fits, returns the expected one, for the error message.
static extent find_block(const module *from, extent scales) {
  const tensor_index *stated = from->tensors;
  extent candidates[STATED_LIMIT + 4];
  int count = stated->block_count;
  memcpy(candidates, stated->blocks, count * sizeof(extent));
  if (stated->whole_rows || !stated->block_count) {
    candidates[count++] = (extent){1, from->columns};
    candidates[count++] = (extent){from->rows, from->columns};
  }
  if (!stated->block_count) {
    candidates[count++] = (extent){128, 128};
    if (scales.columns && from->columns % scales.columns == 0) {
      candidates[count++] = (extent){1, from->columns / scales.columns};
    }
  }
  for (int i = 0; i < count; i++) {
    extent wanted = count_blocks(from, candidates[i]);
    if (wanted.rows == scales.rows && wanted.columns == scales.columns) return candidates[i];
  }
  return candidates[0];
}

status take_scales(const module *from, unsigned kinds, bool grouped, stored_matrix *out) {
  const char *name = scales_name(from);
  extent block = find_block(from, module_extent(from, name));
  grid scales = {0};
  TRY(module_take(from, name, kinds, count_blocks(from, block), &scales));
  bool whole_rows = block.columns == from->columns;
  if (whole_rows && !grouped && tensor_is(scales.from, FLOAT_KINDS) &&
      (block.rows == 1 || scales.size.rows == 1)) {
    out->row_scales = scales;
    return ok();
  }
  if (!whole_rows && block.columns % 16) {
    return tensor_context(
        scales.from,
        failure(STATUS_UNIMPLEMENTED, "its groups of %d are not a multiple of 16", block.columns));
  }
  out->scales = scales;
  out->block_rows = block.rows;
  out->encoding.scale = tensor_number_type(scales.from);
  out->encoding.group = ROUND_UP(block.columns, 16);
  return ok();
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
