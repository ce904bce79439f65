#include "model/weights/slice.h"

#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

// A part's `source`.
typedef struct {
  matrix_part whole;
  int first_member;
  int first_row;
} origin;

typedef struct {
  matrix base;
  origin origins[MATRIX_PART_LIMIT];
} slice;

int slice_column_unit(const matrix *whole) {
  int unit = 16;  // A GPU takes multiples of 8.
  for (const matrix_part *part = whole->parts; part < whole->parts + whole->part_count; part++) {
    const encoding *scheme = &part->encoding;
    if (part->order) return whole->columns;
    if (scheme->code_bits > 8) continue;
    // Codes of any width fill whole words every 32 columns.
    int group = number_has_two_levels(scheme->scale) ? SUPER_GROUP : MAX(scheme->group, 1);
    for (int step = unit; unit % 32 || unit % group;) unit += step;
  }
  return unit;
}

static status read_slice(const matrix_part *part, int index, int first_row, int row_count,
                         planes out) {
  const origin *from = part->source;
  return from->whole.read(&from->whole, from->first_member + index, from->first_row + first_row,
                          row_count, out);
}

static index_range or_all(index_range range, int count) {
  return range.count ? range : (index_range){0, count};
}

static float *slice_bias(const matrix *whole, const slice *self) {
  float *bias = NEW_ARRAY(float, (size_t)self->base.bank * self->base.rows);
  float *to = bias;
  const float *from = whole->bias + (size_t)self->origins[0].first_member * whole->rows;
  for (int expert = 0; expert < self->base.bank; expert++) {
    for (int i = 0; i < whole->part_count; i++) {
      int rows = self->base.parts[i].rows;
      memcpy(to, from + self->origins[i].first_row, rows * sizeof *to);
      to += rows;
      from += whole->parts[i].rows;
    }
  }
  return bias;
}

matrix *slice_create(const matrix *whole, slice_bounds bounds) {
  index_range bank_range = or_all(bounds.bank_range, whole->bank);
  slice *self = NEW(slice);
  self->base = (matrix){
      .name = whole->name,
      .bank = bank_range.count,
      .columns = or_all(bounds.columns, whole->columns).count,
      .part_count = whole->part_count,
      .gate = whole->gate,
  };
  for (int i = 0; i < whole->part_count; i++) {
    const matrix_part *part = &whole->parts[i];
    index_range rows = or_all(bounds.rows[i], part->rows);
    self->origins[i] = (origin){*part, bank_range.first, rows.first};
    self->origins[i].whole.window = bounds.columns;
    self->base.parts[i] = (matrix_part){
        .encoding = part->encoding,
        .rows = rows.count,
        .order = part->order ? part->order + (size_t)bank_range.first * whole->columns : NULL,
        .read = read_slice,
        .source = &self->origins[i],
        .activations = part->activations,
        .activations_asked = part->activations_asked,
    };
    self->base.rows += rows.count;
  }
  if (whole->bias && bounds.columns.first == 0) self->base.bias = slice_bias(whole, self);
  return &self->base;
}

void slice_destroy(matrix *self) {
  free((void *)self->bias);
  free(self);
}
