#include "model/formats/module.h"

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/numbers.h"

bool tensor_is(const tensor *candidate, unsigned kinds) {
  return candidate && (kinds >> candidate->type->kind & 1);
}

// U8 counts as E8M0, since such scales were stored as bytes before safetensors had that type.
number_type tensor_number_type(const tensor *numbers) {
  static const number_type types[] = {
      [TENSOR_E4M3] = NUMBER_E4M3, [TENSOR_E5M2] = NUMBER_E5M2, [TENSOR_E8M0] = NUMBER_E8M0,
      [TENSOR_U8] = NUMBER_E8M0,   [TENSOR_I8] = NUMBER_INT8,   [TENSOR_BF16] = NUMBER_BF16,
      [TENSOR_F16] = NUMBER_F16,   [TENSOR_F32] = NUMBER_F32,
  };
  return types[numbers->type->kind];
}

const tensor *module_find(const module *self, const char *name) {
  const checkpoint *source = self->tensors->source;
  char key[2 * PATH_BYTES];
  char *joint = stpcpy(key, self->path);
  stpcpy(joint + 1, name);
  const tensor *found = NULL;
  for (const char *joints = "._"; *joints && !found; joints++) {
    *joint = *joints;
    found = checkpoint_find(source, key);
  }
  static const char weight[] = "weight";
  if (found || strncmp(name, weight, strlen(weight)) != 0) return found;
  stpcpy(joint, name + strlen(weight));
  return checkpoint_find(source, key);
}

const char *module_choose(const module *self, const char *const *names) {
  for (const char *const *name = names; *name; name++) {
    if (module_find(self, *name)) return *name;
  }
  return names[0];
}

static grid grid_of(const module *self, const tensor *from) {
  const tensor_shape *shape = &from->shape;
  size_t item_bytes = from->type->block_bytes;
  bool stacked = self->bank && from->size_bytes != item_bytes;  // one number serves a whole bank
  if (stacked && (!shape->rank || shape->sizes[0] != self->bank)) return (grid){0};

  int64_t rows = shape->rank > stacked ? shape->sizes[stacked] : 1;
  int64_t columns = 1;
  for (int axis = stacked + 1; axis < shape->rank; axis++) columns *= shape->sizes[axis];
  if (rows > INT_MAX || columns > INT_MAX) return (grid){0};

  const uint8_t *bytes = from->bytes + (stacked ? from->size_bytes / self->bank * self->index : 0);
  size_t row_bytes = columns / from->type->block_values * item_bytes;
  if (self->transposed && shape->rank - stacked == 2 && from->type->block_values == 1) {
    return (grid){from, bytes, {columns, rows}, item_bytes, row_bytes};
  }
  return (grid){from, bytes, {rows, columns}, row_bytes, item_bytes};
}

extent module_extent(const module *self, const char *name) {
  const tensor *found = module_find(self, name);
  return found ? grid_of(self, found).size : (extent){0};
}

static status wrong_shape(const module *self, const tensor *found, extent size) {
  tensor_shape wanted = {0};
  if (self->bank) wanted.sizes[wanted.rank++] = self->bank;
  bool swapped = self->transposed && size.columns > 1;
  wanted.sizes[wanted.rank++] = swapped ? size.columns : size.rows;
  if (size.columns > 1) wanted.sizes[wanted.rank++] = swapped ? size.rows : size.columns;
  return tensor_context(
      found, failure(STATUS_INVALID_ARGUMENT, "its shape is %s, but the config calls for %s",
                     shape_describe(&found->shape).text, shape_describe(&wanted).text));
}

status module_take(const module *self, const char *name, unsigned kinds, extent size, grid *out) {
  const tensor *found = module_find(self, name);
  if (!found) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: tensor %s.%s is missing",
                   self->tensors->source->path, self->path, name);
  }
  if (!tensor_is(found, kinds)) {
    return tensor_context(
        found, failure(STATUS_UNIMPLEMENTED, "type %s is not supported here", found->type->name));
  }
  *out = grid_of(self, found);
  if (!out->from || out->size.rows != size.rows || out->size.columns != size.columns) {
    return wrong_shape(self, found, size);
  }
  tensor_index_mark_used(self->tensors, found);
  return ok();
}

status module_read_vector(const module *self, const char *name, float **out) {
  grid stored = {0};
  TRY(module_take(self, name, FLOAT_KINDS, (extent){self->rows, 1}, &stored));
  assert(stored.from);
  float *values = NEW_ARRAY(float, self->rows);
  encoding_widen(tensor_number_type(stored.from), stored.bytes, self->rows, values);
  for (int i = 0; i < self->rows; i++) {
    if (isfinite(values[i])) continue;
    free(values);
    return tensor_context(stored.from,
                          failure(STATUS_INVALID_ARGUMENT, "value %d is not finite", i));
  }
  *out = values;
  return ok();
}

// Works in tiles, so that each cache line of the transposed tensor is fetched once.
static inline void gather_rows(const grid *self, int first_row, int row_count, size_t item_bytes,
                               uint8_t *out) {
  const grid from = *self;  // which the stores below cannot change
  enum { TILE = 16 };
  for (int top = 0; top < row_count; top += TILE) {
    for (int left = 0; left < from.size.columns; left += TILE) {
      for (int row = top; row < MIN(top + TILE, row_count); row++) {
        uint8_t *to = out + (size_t)row * from.size.columns * item_bytes;
        for (int column = left; column < MIN(left + TILE, from.size.columns); column++) {
          memcpy(to + column * item_bytes, grid_at(&from, first_row + row, column), item_bytes);
        }
      }
    }
  }
}

void grid_copy_rows(const grid *self, int first_row, int row_count, uint8_t *out) {
  size_t item_bytes = self->from->type->block_bytes;
  if (self->row_step_bytes == self->size.columns * item_bytes) {
    memcpy(out, grid_at(self, first_row, 0), row_count * self->row_step_bytes);
  } else if (self->column_step_bytes == item_bytes) {
    size_t row_bytes = self->size.columns * item_bytes;
    for (int i = 0; i < row_count; i++) {
      memcpy(out + i * row_bytes, grid_at(self, first_row + i, 0), row_bytes);
    }
  } else if (item_bytes == 4) {
    gather_rows(self, first_row, row_count, 4, out);
  } else if (item_bytes == 2) {
    gather_rows(self, first_row, row_count, 2, out);
  } else {
    gather_rows(self, first_row, row_count, 1, out);
  }
}

float grid_value(const grid *self, int row, int column) {
  float value;
  encoding_widen(tensor_number_type(self->from), grid_at(self, row, column), 1, &value);
  return value;
}
