// The register-blocked product that matrices and attention share:
//
//     sums[i] += sum over k < depth of columns[k] * inputs[i][first + k * stride]
#pragma once

#include "base/numbers.h"
#include "cpu/kernels/lanes.h"

enum { TILE_INPUT_LIMIT = 8 };  // each takes a general register

// One value for each row of a panel.
typedef floats panel_column[PANEL_VECTORS];

typedef struct {
  const panel_column *columns;
  int depth;
  int first;
  int stride;
  int vectors;  // of each column that are in use
} tile_operands;

INLINE void accumulate_tile(tile_operands operands, const float *const *inputs, int count,
                            panel_column *sums) {
  panel_column held[TILE_INPUT_LIMIT];
  UNROLLED for (int i = 0; i < count; i++) {
    UNROLLED for (int v = 0; v < operands.vectors; v++) held[i][v] = sums[i][v];
  }
  for (ptrdiff_t k = 0; k < operands.depth; k++) {
    UNROLLED for (int v = 0; v < operands.vectors; v++) {
      UNROLLED for (int i = 0; i < count; i++) {
        floats input = splat(inputs[i][operands.first + k * operands.stride]);
        held[i][v] = multiply_add(operands.columns[k][v], input, held[i][v]);
      }
    }
  }
  UNROLLED for (int i = 0; i < count; i++) {
    UNROLLED for (int v = 0; v < operands.vectors; v++) sums[i][v] = held[i][v];
  }
}

INLINE void accumulate(tile_operands operands, const float *const *inputs, int count,
                       panel_column *sums) {
  int i = 0, most = MIN(TILE_SUMS / operands.vectors, TILE_INPUT_LIMIT);
  for (; i + most <= count; i += most) accumulate_tile(operands, inputs + i, most, sums + i);
  UNROLLED for (int size = 4; size > 0; size /= 2) {
    if (size >= most || i + size > count) continue;
    accumulate_tile(operands, inputs + i, size, sums + i);
    i += size;
  }
}
