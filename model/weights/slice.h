// Part of a matrix as a matrix of its own, in any encoding. It reads only that part of the whole.
#pragma once

#include "model/weights/weights.h"

// An empty range stands for all.
typedef struct {
  index_range bank_range;
  index_range rows[MATRIX_PART_LIMIT];  // of each part
  index_range columns;                  // starts and ends where `slice_column_unit` allows
} slice_bounds;

// A matrix's columns may be cut at multiples of this. With act-order it is the whole width.
int slice_column_unit(const matrix *whole);

// The whole must outlive the slice. Among slices by column, whose results are added up, only the
// one that starts at column 0 has the bias.
matrix *slice_create(const matrix *whole, slice_bounds bounds);
void slice_destroy(matrix *self);
