// Unquantized weights: BF16, F16 or F32, as each tensor has it.

#include "model/formats/format.h"

static bool recognizes(const module *from) {
  return tensor_is(module_find(from, "weight"), FLOAT_KINDS);
}

static status bind(const module *from, stored_matrix *out) {
  TRY(module_take(from, codes_name(from), FLOAT_KINDS, (extent){from->rows, from->columns},
                  &out->codes));
  const tensor *weights = out->codes.from;
  out->format = "dense";
  out->encoding =
      (encoding){.code = tensor_number_type(weights), .code_bits = weights->type->block_bytes * 8};
  return ok();
}

const weight_format dense_format = {recognizes, bind};
