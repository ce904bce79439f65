// What the formats of integer codes share: bit streams, zero points and column orders.
#pragma once

#include <string.h>

#include "model/formats/format.h"

// Finds the bits per code, from the shape of a tensor that packs each row into 32-bit words.
MUST_USE status find_code_bits(const module *from, int *bits);

// The opposite of `encoding_spread`.
void pack_codes(const uint8_t *codes, int bits, int count, uint8_t *stream);

static inline uint32_t grid_word(const grid *self, int row, int column) {
  uint32_t word;
  memcpy(&word, grid_at(self, row, column), sizeof word);
  return word;
}

// Field `index` of the bit stream that runs down one column of a grid of words.
uint32_t grid_field(const grid *self, int bits, int index, int column);

// Takes zero points that are packed down the columns, one for each of the scales already taken.
MUST_USE status take_packed_zeros(const module *from, const char *name, stored_matrix *out);

// Writes the plane of zeros, a call of `zero` for each.
static inline void lower_zeros(const stored_matrix *self, int first_row, int row_count, planes out,
                               uint32_t (*zero)(const stored_matrix *self, int row, int group)) {
  uint8_t *next = out.bytes[PLANE_ZEROS];
  for (int row = first_row; row < first_row + row_count; row++) {
    for (int group = 0; group < self->zeros.size.columns; group++) *next++ = zero(self, row, group);
  }
}

// Takes the tensor that gives each column's group (g_idx). It may be absent unless `required`.
MUST_USE status take_column_groups(const module *from, const char *name, bool required,
                                   stored_matrix *out);

// Makes a part's `order`, which brings each group's columns together. It stays NULL if they already
// are in every matrix of the bank, and needs freeing even after a failure.
MUST_USE status find_column_order(const stored_matrix *bank, int count, const int32_t **out);

// Puts lowered rows of codes into such an order.
void reorder_codes(const stored_matrix *self, const int32_t *order, int row_count, uint8_t *rows);
