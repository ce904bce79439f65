// A stored matrix as plain floats in another shape, for weights that no product reads as they lie.
#pragma once

#include "model/weights/weights.h"

// Decodes some rows of one matrix of a part, with each column in its input's place.
MUST_USE status matrix_read_floats(const matrix *weights, int index, int first_row, int row_count,
                                   float *out);

// Takes a matrix of one part and no bias. The result has all matrices of its bank end to end, in
// BF16 if they are stored so and else in F32. Each run of `transposed_rows` rows, unless that is 0,
// is transposed. It is decoded as it is read, and `matrix_destroy` frees both.
matrix *plain_matrix_create(matrix *stored, int transposed_rows);

// The matrix that a part of such a result is made from; NULL for any other part.
matrix *plain_part_origin(const matrix_part *part);
