#include "model/formats/integers.h"

#include <assert.h>

#include "base/numbers.h"

status find_code_bits(const module *from, int *bits) {
  static const int widths[] = {2, 3, 4, 5, 6, 8};
  const char *name = codes_name(from);
  unsigned stated = from->tensors->code_widths;
  for (size_t i = 0; i < COUNT_OF(widths); i++) {
    *bits = widths[i];
    bool fits = DIVIDE_UP(from->columns * *bits, 32) == module_extent(from, name).columns;
    if (fits && (!stated || stated >> *bits & 1)) return ok();
  }
  const tensor *codes = module_find(from, name);
  return tensor_context(codes, failure(STATUS_INVALID_ARGUMENT,
                                       "its shape is %s, which does not hold %d inputs at the "
                                       "config's bits (2, 3, 4, 5, 6 and 8 are supported)",
                                       shape_describe(&codes->shape).text, from->columns));
}

void pack_codes(const uint8_t *codes, int bits, int count, uint8_t *stream) {
  assert(bits <= 8);
  if (bits == 4 && count % 2 == 0) {
#pragma omp simd
    for (size_t i = 0; i < (size_t)count / 2; i++) stream[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    return;
  }
  // Eight codes at a time: neighbours close up in pairs, then in fours, then all together.
  const uint64_t bytes = 0x00ff00ff00ff00ff;
  const uint64_t pairs = 0x0000ffff0000ffff;
  for (int done = 0; done < count; done += 8, stream += bits) {
    bool has_room = (count - done) * bits >= 64;  // for whole words, which copy in one move
    uint64_t word = 0;
    if (has_room) memcpy(&word, codes + done, sizeof word);
    if (!has_room) memcpy(&word, codes + done, MIN(8, count - done));
    word = (word & bytes) | (word >> 8 & bytes) << bits;
    word = (word & pairs) | (word >> 16 & pairs) << 2 * bits;
    word = (word & UINT32_MAX) | word >> 32 << 4 * bits;
    if (has_room) memcpy(stream, &word, sizeof word);
    if (!has_room) memcpy(stream, &word, DIVIDE_UP((count - done) * bits, 8));
  }
}

uint32_t grid_field(const grid *self, int bits, int index, int column) {
  int word = index * bits / 32;
  int shift = index * bits % 32;
  uint32_t field = grid_word(self, word, column) >> shift;
  if (shift + bits > 32) field |= grid_word(self, word + 1, column) << (32 - shift);
  return field & ((1U << bits) - 1);
}

status take_packed_zeros(const module *from, const char *name, stored_matrix *out) {
  extent words = {DIVIDE_UP(from->rows * out->encoding.code_bits, 32), out->scales.size.columns};
  out->encoding.has_zeros = true;
  return module_take(from, name, KIND(I32), words, &out->zeros);
}

status take_column_groups(const module *from, const char *name, bool required, stored_matrix *out) {
  if (!required && !module_find(from, name)) return ok();
  return module_take(from, name, KIND(I32), (extent){from->columns, 1}, &out->column_groups);
}

static int group_size(const stored_matrix *self) {
  return self->encoding.group ? self->encoding.group : self->columns;
}

// compressed-tensors fills the groups with -1 where it never reordered.
static bool is_in_order(const stored_matrix *self) {
  if (!self->column_groups.from) return true;
  bool plain = true;
  bool unset = true;
  for (int first = 0, size = group_size(self); first < self->columns; first += size) {
    for (int k = first; k < MIN(first + size, self->columns); k++) {
      int32_t group = (int32_t)grid_word(&self->column_groups, k, 0);
      plain &= group == first / size;
      unset &= group == -1;
    }
  }
  return plain || unset;
}

static status sort_columns(const stored_matrix *self, int32_t *order) {
  int size = group_size(self);
  uint32_t groups = DIVIDE_UP(self->columns, size);
  int *filled = NEW_ARRAY(int, groups);
  bool plain = is_in_order(self);
  int k = 0;
  for (; k < self->columns; k++) {
    uint32_t group = plain ? (uint32_t)(k / size) : grid_word(&self->column_groups, k, 0);
    if (group >= groups || filled[group] == MIN(size, self->columns - (int)group * size)) break;
    order[group * size + filled[group]++] = k;
  }
  free(filled);
  if (k == self->columns) return ok();
  return tensor_context(
      self->column_groups.from,
      failure(STATUS_INVALID_ARGUMENT, "it does not divide the columns into groups of %d", size));
}

status find_column_order(const stored_matrix *bank, int count, const int32_t **out) {
  int index = 0;
  while (index < count && is_in_order(&bank[index])) index++;
  if (index == count) return ok();
  size_t columns = bank[0].columns, total = count * columns;
  int32_t *order = NEW_ARRAY(int32_t, total);
  *out = order;
  for (index = 0; index < count; index++) TRY(sort_columns(&bank[index], order + index * columns));
  return ok();
}

void reorder_codes(const stored_matrix *self, const int32_t *order, int row_count, uint8_t *rows) {
  int columns = self->columns;
  size_t row_bytes = encoding_plane_bytes(&self->encoding, PLANE_CODES, columns);
  uint8_t *stored = NEW_ARRAY(uint8_t, columns + 7);
  uint8_t *sorted = NEW_ARRAY(uint8_t, columns);
  for (uint8_t *row = rows; row < rows + row_count * row_bytes; row += row_bytes) {
    encoding_spread(row, self->encoding.code_bits, columns, stored);
    for (int j = 0; j < columns; j++) sorted[j] = stored[order[j]];
    pack_codes(sorted, self->encoding.code_bits, columns, row);
  }
  free(stored);
  free(sorted);
}
