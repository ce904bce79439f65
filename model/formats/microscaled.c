// MXFP4 and MXFP8: E2M1 or FP8 codes, and a power of two for each 32. gpt-oss has `blocks` and
// `scales`, MLX packs its codes into words, and the others have bytes and a `weight_scale`.

#include "base/numbers.h"
#include "model/formats/format.h"

enum { GROUP = 32 };

static bool recognizes(const module *from) {
  const char *scales = scales_name(from);
  if (module_find(from, "blocks")) return true;
  if (!tensor_is(module_find(from, scales), EXPONENT_KINDS)) return false;
  bool is_fp8 = tensor_is(module_find(from, "weight"), FP8_KINDS);
  return !is_fp8 || module_extent(from, scales).rows == from->rows;  // else FP8 in square blocks
}

static status bind(const module *whole, stored_matrix *out) {
  module from = *whole;
  if (module_find(&from, "blocks")) from.transposed = false;  // unlike gpt-oss's BF16 banks

  const tensor *codes = module_find(&from, codes_name(&from));
  bool is_fp8 = tensor_is(codes, FP8_KINDS);
  bool wide = is_fp8 || (tensor_is(codes, KIND(U32)) &&
                         module_extent(&from, "weight").columns == from.columns / 4);
  out->format = wide ? "MXFP8" : "MXFP4";
  out->encoding =
      (encoding){.code = wide ? NUMBER_E4M3 : NUMBER_E2M1, .scale = NUMBER_E8M0, .group = GROUP};
  if (is_fp8) out->encoding.code = tensor_number_type(codes);
  TRY(take_codes(&from, FP8_KINDS | KIND(U8) | KIND(U32), wide ? 8 : 4, out));
  extent groups = {from.rows, DIVIDE_UP(from.columns, GROUP)};
  return module_take(&from, scales_name(&from), EXPONENT_KINDS, groups, &out->scales);
}

const weight_format microscaled_format = {recognizes, bind};
