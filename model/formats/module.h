// A module: the tensors that share a path, such as "model.layers.0.mlp.up_proj", and together hold
// one matrix. Formats see each tensor as a 2D grid, so they need not handle banks or transposition.
#pragma once

#include "model/formats/tensor_index.h"
#include "model/weights/encoding.h"

enum { PATH_BYTES = 192 };

typedef struct {
  tensor_index *tensors;
  char path[PATH_BYTES];
  int rows;
  int columns;
  int bank;         // 0, or the size of a first axis that all its tensors have
  int index;        // along that axis
  bool transposed;  // its tensors' two axes are swapped
} module;

// A tensor, or one expert's share of it, as rows and columns. Further axes fold into the columns.
typedef struct {
  const tensor *from;  // NULL: there is no such grid
  const uint8_t *bytes;
  extent size;
  size_t row_step_bytes;
  size_t column_step_bytes;
} grid;

// A set of tensor kinds.
#define KIND(name) (1U << TENSOR_##name)
#define FLOAT_KINDS (KIND(BF16) | KIND(F16) | KIND(F32))
#define FP8_KINDS (KIND(E4M3) | KIND(E5M2))
#define EXPONENT_KINDS (KIND(E8M0) | KIND(U8))

// Whether the tensor exists, and is of one of these kinds.
bool tensor_is(const tensor *candidate, unsigned kinds);

// The type of the numbers in a tensor of floats or of bytes.
number_type tensor_number_type(const tensor *numbers);

// The tensor PATH.NAME or PATH_NAME, or NULL. Where the weight is named PATH alone,
// "weight_scale" is PATH_scale, and so on.
const tensor *module_find(const module *self, const char *name);

// The first name in a NULL-terminated list that the module has, or else names[0].
const char *module_choose(const module *self, const char *const *names);

// The size of a tensor's grid: 0 by 0 if it is missing or lacks the bank's axis.
extent module_extent(const module *self, const char *name);

// Marks a tensor as used and gives its grid. Fails if it is missing, or has another kind or size.
MUST_USE status module_take(const module *self, const char *name, unsigned kinds, extent size,
                            grid *out);

// Reads a float tensor that has one finite value for each of the module's rows, into new memory.
MUST_USE status module_read_vector(const module *self, const char *name, float **out);

static inline const uint8_t *grid_at(const grid *self, int row, int column) {
  return self->bytes + row * self->row_step_bytes + column * self->column_step_bytes;
}

// Copies whole rows, one straight after another.
void grid_copy_rows(const grid *self, int first_row, int row_count, uint8_t *out);

// One element, for a tensor of floats or of bytes.
float grid_value(const grid *self, int row, int column);
