#include "model/formats/part.h"

#include "base/numbers.h"
#include "model/formats/integers.h"

// GGUF interleaves the two halves of each query and key head in some families, which this undoes.
int part_stored_row(const part_source *source, int row) {
  if (source->row_map) return source->row_map[row];
  int head_size = source->bank[0].codes.from->paired_head_size;
  if (!head_size) return source->first_row + row * source->row_step;
  int within = row % head_size;
  return row - within + within % (head_size / 2) * 2 + within / (head_size / 2);
}

// Whether no number has all the bits of `mask` set among its highest 16.
static inline bool none_has(uint32_t mask, size_t item_bytes, const uint8_t *numbers,
                            size_t size_bytes) {
  uint8_t found = 0;
#pragma omp simd reduction(| : found)
  for (size_t i = 0; i < size_bytes / item_bytes; i++) {
    uint8_t high = numbers[(i + 1) * item_bytes - 1];
    uint8_t low = numbers[(i + 1) * item_bytes - 1 - (item_bytes > 1)];
    found |= (uint8_t)((~high & mask >> 8) | (~low & mask)) == 0;
  }
  return !found;
}

static bool all_finite(number_type type, const uint8_t *numbers, size_t size_bytes) {
  if (type == NUMBER_E4M3) return none_has(0x7f00, 1, numbers, size_bytes);
  if (type == NUMBER_E8M0) return none_has(0xff00, 1, numbers, size_bytes);
  if (type == NUMBER_F16) return none_has(0x7c00, 2, numbers, size_bytes);
  if (type == NUMBER_BF16) return none_has(0x7f80, 2, numbers, size_bytes);
  return type != NUMBER_F32 || none_has(0x7f80, 4, numbers, size_bytes);
}

static status check_scales(const stored_matrix *stored, int row_count, planes lowered) {
  const encoding *scheme = &stored->encoding;
  const struct {
    plane which;
    number_type type;
    const tensor *from;  // NULL: it is stored among the codes
  } terms[] = {
      {PLANE_SCALES, scheme->scale, stored->scales.from},
      {PLANE_OFFSETS, scheme->scale, stored->offsets.from},
      {PLANE_SUPER_SCALES, NUMBER_F16, NULL},
      {PLANE_ROW_SCALES, NUMBER_F32, stored->row_scales.from},
  };
  for (size_t i = 0; i < COUNT_OF(terms); i++) {
    size_t size_bytes = encoding_plane_bytes(scheme, terms[i].which, stored->columns) * row_count;
    if (all_finite(terms[i].type, lowered.bytes[terms[i].which], size_bytes)) continue;
    return tensor_context(terms[i].from ? terms[i].from : stored->codes.from,
                          failure(STATUS_INVALID_ARGUMENT, "it gives a scale that is not finite"));
  }
  return ok();
}

// Narrows a grid to the columns that belong to a range of the matrix's. `parts` columns of the grid
// stand for `width` columns of the matrix.
static void narrow_grid(grid *self, index_range window, int width, int64_t parts) {
  if (!self->from) return;
  int64_t first = window.first * parts / width;
  self->bytes += first / self->from->type->block_values * self->column_step_bytes;
  self->size.columns = DIVIDE_UP(window.count * parts, width);
}

static stored_matrix narrowed(stored_matrix stored, index_range window) {
  if (!window.count) return stored;
  narrow_grid(&stored.codes, window, stored.columns, stored.codes.size.columns);
  narrow_grid(&stored.scales, window, stored.encoding.group, 1);
  narrow_grid(&stored.zeros, window, stored.encoding.group, 1);
  narrow_grid(&stored.offsets, window, stored.encoding.group, 1);
  stored.columns = window.count;
  return stored;
}

status part_read(const matrix_part *part, int index, int first_row, int row_count, planes out) {
  const part_source *source = part->source;
  const stored_matrix window = narrowed(source->bank[index], part->window), *stored = &window;
  bool blocks_apart = part->window.count && stored->codes.from->type->block_values > 1;
  for (int i = 0, run; i < row_count; i += run) {
    int first = part_stored_row(source, first_row + i);
    for (run = 1; !blocks_apart && i + run < row_count; run++) {
      if (part_stored_row(source, first_row + i + run) != first + run) break;
    }
    stored->lower(stored, first, run, encoding_skip_rows(&part->encoding, stored->columns, out, i));
  }
  if (part->order) {
    reorder_codes(stored, part->order + (size_t)index * stored->columns, row_count,
                  out.bytes[PLANE_CODES]);
  }
  return check_scales(stored, row_count, out);
}
