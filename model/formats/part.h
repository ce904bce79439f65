// Reads a matrix's part from the stored matrices behind it.
#pragma once

#include "model/formats/format.h"
#include "model/weights/weights.h"

// A part's `source`.
typedef struct {
  int first_row;
  int row_step;
  int32_t *row_map;  // NULL, or it replaces the two above
  stored_matrix bank[];
} part_source;

// Where the stored matrices keep one of the part's rows.
int part_stored_row(const part_source *source, int row);

// A part's `read`.
MUST_USE status part_read(const matrix_part *part, int index, int first_row, int row_count,
                          planes out);
