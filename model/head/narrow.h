// A "narrow" copy of a matrix: one with fewer bits, quantized as its rows are read.
#pragma once

#include "model/weights/weights.h"

typedef enum {
  NARROW_INT8,       // a scale for each row
  NARROW_INT4,       // a scale for each 64 columns
  NARROW_FP8_ROW,    // E4M3, a scale for each row
  NARROW_FP8_BLOCK,  // E4M3, a scale for each 128 columns
  NARROW_RESIDUAL,   // what NARROW_FP8_ROW leaves out, in 4 bits with a scale for each 64 columns
} narrowing;

// `stored` must not be an expert bank, and must outlive the result. Release that with `free`.
//
// `reaches` is NULL, or for a one-part matrix gets an error bound r for each row as it is read. For
// any input x, the row's sum differs from the stored row's by at most r |x| before the bias, on any
// backend.
matrix *narrow_create(const matrix *stored, narrowing how, float *reaches);
