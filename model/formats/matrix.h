// Builds a matrix from the modules that hold its parts. Building checks names, types and shapes,
// and reads only biases and column orders. A part's `read` checks its scales as it lowers them.
#pragma once

#include "model/formats/module.h"
#include "model/weights/weights.h"

typedef enum {
  BANK_NONE,        // SCOPE.MODULE
  BANK_PER_EXPERT,  // SCOPE.EXPERT.MODULE
  BANK_STACKED,     // SCOPE.MODULE, with the experts along a first axis
  BANK_TRANSPOSED,  // the same, as [experts][columns][rows]
} bank_layout;

// A part is the rows first_row, first_row + row_step, and so on, of a module, or else those that
// `row_map` lists.
typedef struct {
  const char *module;  // NULL after the last part
  int rows;
  int module_rows;  // 0: the part is the whole module
  int first_row;
  int row_step;
  const int32_t *row_map;  // NULL, or [rows]
} part_plan;

typedef struct {
  const char *scope;  // ends in a dot, or is empty
  part_plan parts[MATRIX_PART_LIMIT];
  int columns;
  bank_layout layout;
  int experts;
  bool biased;
  gating gate;
} matrix_plan;

// Whether the checkpoint has weights where the plan starts.
bool matrix_exists(tensor_index *tensors, const matrix_plan *plan);

// The checkpoint must outlive the matrix.
MUST_USE status matrix_create(tensor_index *tensors, const matrix_plan *plan, matrix **out);
void matrix_destroy(matrix *self);

// The name of the format that a part is stored in.
const char *matrix_part_format(const matrix_part *part);
