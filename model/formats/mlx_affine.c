// MLX's affine mode: W = code * scale + bias, with one bit stream for each row. The shapes give the
// bits and the group, so the config's overrides need no matching.

#include "model/formats/integers.h"

static bool recognizes(const module *from) {
  return tensor_is(module_find(from, "weight"), KIND(U32));
}

static status bind(const module *from, stored_matrix *out) {
  int bits;
  TRY(find_code_bits(from, &bits));
  out->format = "MLX affine";
  out->encoding = (encoding){.code = NUMBER_UNSIGNED, .has_offsets = true};
  TRY(take_codes(from, KIND(U32), bits, out));
  TRY(take_scales(from, FLOAT_KINDS, true, out));
  return module_take(from, "biases", 1U << out->scales.from->type->kind,
                     (extent){from->rows, out->scales.size.columns}, &out->offsets);
}

const weight_format mlx_affine_format = {recognizes, bind};
