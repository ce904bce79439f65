// NVFP4: E2M1 codes, an E4M3 scale for each 16, and a global scale for each module.
//
//   producer            codes              scales              global scale
//   Model Optimizer     weight U8          weight_scale E4M3   weight_scale_2 multiplies
//   compressed-tensors  weight_packed U8   weight_scale E4M3   weight_global_scale divides
//   MLX                 weight U32         scales U8           none

#include "base/numbers.h"
#include "model/formats/format.h"

enum { GROUP = 16 };

static bool recognizes(const module *from) {
  const tensor *codes = module_find(from, codes_name(from));
  const char *scales = scales_name(from);
  bool in_bytes = tensor_is(module_find(from, scales), EXPONENT_KINDS);
  if (tensor_is(codes, KIND(U32))) {
    return in_bytes && module_extent(from, scales).columns == from->columns / GROUP;
  }
  return tensor_is(codes, KIND(U8)) && !in_bytes && !module_find(from, "blocks");
}

static status bind(const module *from, stored_matrix *out) {
  out->format = "NVFP4";
  out->encoding = (encoding){.code = NUMBER_E2M1, .scale = NUMBER_E4M3, .group = GROUP};
  TRY(take_codes(from, KIND(U8) | KIND(U32), 4, out));
  bool is_mlx = tensor_is(out->codes.from, KIND(U32));
  extent groups = {from->rows, DIVIDE_UP(from->columns, GROUP)};
  TRY(module_take(from, scales_name(from), is_mlx ? KIND(U8) : KIND(E4M3), groups, &out->scales));
  if (is_mlx) return ok();

  out->row_scales_divide = module_find(from, "weight_packed");
  const char *global = out->row_scales_divide ? "weight_global_scale" : "weight_scale_2";
  return module_take(from, global, FLOAT_KINDS, (extent){1, 1}, &out->row_scales);
}

const weight_format nvfp4_format = {recognizes, bind};
