#include "checkpoint/tensor.h"

#include <inttypes.h>
#include <stdio.h>

status tensor_measure(const tensor *self, size_t *size_bytes) {
  const int64_t value_limit = (int64_t)1 << 48;
  const tensor_shape *shape = &self->shape;
  int64_t values = 1;
  int64_t last_size = 1;
  int64_t bound = 1;  // counts an empty axis as 1, so that no part of the shape overflows either
  for (int axis = 0; axis < shape->rank; axis++) {
    int64_t size = shape->sizes[axis];
    if (size < 0 || size > value_limit / bound) {
      return failure(STATUS_INVALID_ARGUMENT, "the shape %s is absurd", shape_describe(shape).text);
    }
    values *= size;
    last_size = size;
    bound *= size ? size : 1;
  }
  const tensor_type *type = self->type;
  if (type->kind != TENSOR_OTHER && last_size % type->block_values) {
    return failure(STATUS_INVALID_ARGUMENT, "the shape %s is not whole %s blocks of %d",
                   shape_describe(shape).text, type->name, type->block_values);
  }
  *size_bytes = values / type->block_values * type->block_bytes;
  return ok();
}

status tensor_context(const tensor *self, status result) {
  return with_context(result, "%s: tensor %s", self->file, self->name);
}

shape_name shape_describe(const tensor_shape *shape) {
  shape_name name = {"["};
  int length = 1;
  for (int axis = 0; axis < shape->rank; axis++) {
    length += snprintf(name.text + length, sizeof name.text - length, "%s%" PRId64,
                       axis ? ", " : "", shape->sizes[axis]);
  }
  name.text[length] = ']';
  return name;
}
