// FP8: E4M3 or E5M2 weights times a scale for the tensor, for each row or for each block. Whatever
// the producer calls it, weight_scale_inv included, the scale multiplies.

#include "model/formats/format.h"

static bool recognizes(const module *from) {
  return tensor_is(module_find(from, "weight"), FP8_KINDS);
}

static status bind(const module *from, stored_matrix *out) {
  TRY(take_codes(from, FP8_KINDS, 8, out));
  out->format = "FP8";
  out->encoding.code = tensor_number_type(out->codes.from);
  return take_scales(from, FLOAT_KINDS | EXPONENT_KINDS, false, out);
}

const weight_format fp8_format = {recognizes, bind};
