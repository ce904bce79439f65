// The two kinds of weights: small FP32 vectors, and encoded matrices that are read on demand.
//
// Both are immutable. `placed` is a backend's own copy, set once when a runner loads the model.
#pragma once

#include "base/status.h"
#include "model/weights/activations.h"

typedef struct {
  int length;
  float *values;
  const float *placed;
} vector;

typedef struct {
  int first;
  int count;
} index_range;

// A range of a matrix's rows that comes from one module of a checkpoint, such as the k of QKV.
typedef struct matrix_part matrix_part;
struct matrix_part {
  encoding encoding;
  int rows;

  // NULL, or [bank][columns]: encoded column j multiplies input order[j].
  const int32_t *order;

  // Lowers some rows of one matrix of the bank into `out`. Many threads may call it at once.
  status (*read)(const matrix_part *part, int index, int first_row, int row_count, planes out);
  const void *source;  // for `read`
  index_range window;  // the source's columns that `read` gives (see slice.h); empty: all

  // A GPU quantizes the inputs only in products that are faster for it. The CPU gains nothing, so
  // it quantizes them only if the user asked for it, and then in all products.
  activation_kind activations;
  bool activations_asked;
};

// What a matrix of two equal parts, gate then up, makes of each pair of sums.
typedef enum {
  GATE_NONE,
  GATE_SILU,       // silu(gate) * up
  GATE_GELU_TANH,  // gelu(gate) * up
  GATE_CLAMPED,    // g sigmoid(1.702 g) (u + 1), with g <= limit and |u| <= limit
} gate_kind;

typedef struct {
  gate_kind kind;
  float limit;
} gating;

enum { MATRIX_PART_LIMIT = 3 };

// A bank of equally shaped matrices: one for each expert, or just one. y = W x + bias.
typedef struct placed_matrix placed_matrix;
typedef struct {
  const char *name;  // for messages
  int bank;
  int rows;  // of all parts together
  int columns;
  int part_count;
  matrix_part parts[MATRIX_PART_LIMIT];
  const float *bias;  // NULL, or [bank][rows]
  gating gate;
  placed_matrix *placed;
} matrix;
