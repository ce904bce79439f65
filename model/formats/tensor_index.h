// A checkpoint's tensors during one load: which have been used, and what the quantizer stated.
//
// The tensors decide a module's format. The quantizer's settings supply only what shapes cannot
// show, so no list of included or excluded modules is ever matched. One thread uses an index.
#pragma once

#include "model/formats/settings.h"

typedef struct {
  int rows;
  int columns;
} extent;

enum { STATED_LIMIT = 16 };

typedef struct {
  const checkpoint *source;
  bool *used;  // for each tensor

  const char *method;  // the quant_method, or ""

  // What the settings state for any module at all. Shapes must agree with one of these.
  unsigned code_widths;  // bit b: codes of b bits
  bool whole_rows;       // a scale may serve a whole row, or a whole matrix
  int block_count;
  extent blocks[STATED_LIMIT];  // of weights that share a scale; a group is a block of one row
  activation_schemes activations;
} tensor_index;

// Fails on a quantizer whose tensors could be taken for another's. Call `tensor_index_deinit`
// either way.
MUST_USE status tensor_index_init(tensor_index *self, const checkpoint *source);
void tensor_index_deinit(tensor_index *self);

void tensor_index_mark_used(tensor_index *self, const tensor *used);

// Marks every tensor whose name has this prefix as used.
void tensor_index_pass_over(tensor_index *self, const char *prefix);

// Fails on a tensor that would change the text model's results and has not been used.
MUST_USE status tensor_index_check_all_used(const tensor_index *self);
