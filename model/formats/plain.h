// A stored matrix, dequantized and reshaped, for weights that can't be used as they are stored.
#pragma once

#include "model/weights/weights.h"

// Dequantizes some rows of matrix `index` of a one-part bank, and undoes any act-order permutation.
MUST_USE status matrix_read_floats(const matrix *weights, int index, int first_row, int row_count,
                                   float *out);

// Takes ownership of a matrix with one part and no bias. The result has all matrices of its bank
// end to end, in BF16 if they are stored so and else in F32. Unless `transposed_rows` is 0, each
// run of that many rows is transposed. It is decoded as it is read. `matrix_destroy` frees both.
matrix *plain_matrix_create(matrix *stored, int transposed_rows);

// The matrix that a part of such a result is made from; NULL for any other part.
matrix *plain_part_origin(const matrix_part *part);
