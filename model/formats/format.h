// A weight format: how to recognize a module's tensors, and how to lower them to an encoding.
#pragma once

#include "model/formats/module.h"

// GPTQ v1 stores each zero point minus one, and its producers disagree on how that stores a 0.
typedef enum {
  ZEROS_AS_THEY_ARE,
  ZEROS_WRAPPED,    // the greatest field stands for 0
  ZEROS_UNWRAPPED,  // there is no 0, and the greatest field stands for 2^bits
  ZEROS_BY_WORD,    // the ones are subtracted word-wide, so a 0 borrows from the next field
} zero_convention;

// One matrix as its checkpoint stores it. It is immutable once bound.
typedef struct stored_matrix stored_matrix;
struct stored_matrix {
  const char *format;  // such as "NVFP4"
  encoding encoding;
  int columns;

  // Writes planes, with columns in their stored order. Many threads may call it at once.
  void (*lower)(const stored_matrix *self, int first_row, int row_count, planes out);

  // The tensors behind the terms of encoding.h's formula. An absent one has a NULL `from`.
  grid codes;
  grid scales;
  int block_rows;  // 0, or the rows that share each row of `scales`
  grid zeros;
  zero_convention zeros_stored;
  grid offsets;
  grid row_scales;  // one for each row, or one for all
  bool row_scales_divide;
  grid column_groups;  // act-order: the I32 group of each column
};

typedef struct {
  bool (*recognizes)(const module *from);

  // Checks the tensors and fills in `out`, which comes with `columns` set and with
  // `lower_by_copying` as its `lower`.
  status (*bind)(const module *from, stored_matrix *out);
} weight_format;

extern const weight_format awq_format, compressed_integer_format, dense_format, fp8_format,
    gguf_block_format, gptq_format, microscaled_format, mlx_affine_format, nvfp4_format;

// Whether the module has a tensor that could hold weights.
bool format_finds_weights(const module *from);

// Binds a module in whichever format it has.
MUST_USE status format_bind(const module *from, stored_matrix *out);

// The names under which the module keeps its codes and its scales.
const char *codes_name(const module *from);
const char *scales_name(const module *from);

// Takes codes of `bits` bits that are packed along each row, in a tensor of one of these kinds.
MUST_USE status take_codes(const module *from, unsigned kinds, int bits, stored_matrix *out);

// Takes scales of these kinds. Their shape shows whether they are for the matrix, each row, groups
// or blocks. Float scales for whole rows become row scales, unless `grouped`.
MUST_USE status take_scales(const module *from, unsigned kinds, bool grouped, stored_matrix *out);

// For grids that are already laid out as planes. `lower_scales` copies the scales, offsets and row
// scales, and `lower_by_copying` the codes too. Neither writes the zeros.
void lower_by_copying(const stored_matrix *self, int first_row, int row_count, planes out);
void lower_scales(const stored_matrix *self, int first_row, int row_count, planes out);
