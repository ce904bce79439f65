// compressed-tensors' integers: W = (q - zero point) * scale, with q and the zero point signed.
//
// `weight_packed` already holds q + 2^(bits - 1), as does a packed zero point. A plain I8 `weight`
// and an unpacked zero point get that offset here.

#include <math.h>

#include "model/formats/integers.h"

static const char zeros_name[] = "weight_zero_point";

static bool recognizes(const module *from) {
  return tensor_is(module_find(from, "weight_packed"), KIND(I32)) ||
         tensor_is(module_find(from, "weight"), KIND(I8));
}

static int middle(const stored_matrix *self) {
  return 1 << (self->encoding.code_bits - 1);
}

static uint32_t packed_zero(const stored_matrix *self, int row, int group) {
  return grid_field(&self->zeros, self->encoding.code_bits, row, group);
}

static uint32_t unpacked_zero(const stored_matrix *self, int row, int group) {
  return (int)grid_value(&self->zeros, row / self->block_rows, group) + middle(self);
}

static void lower(const stored_matrix *self, int first_row, int row_count, planes out) {
  lower_by_copying(self, first_row, row_count, out);
  if (tensor_is(self->codes.from, KIND(I8))) {
    uint8_t *codes = out.bytes[PLANE_CODES];
    size_t count = (size_t)row_count * self->columns;
#pragma omp simd
    for (size_t i = 0; i < count; i++) codes[i] ^= 0x80;
  }
  if (tensor_is(self->zeros.from, KIND(I32))) {
    lower_zeros(self, first_row, row_count, out, packed_zero);
  } else if (self->zeros.from) {
    lower_zeros(self, first_row, row_count, out, unpacked_zero);
  }
}

static status take_unpacked_zeros(const module *from, stored_matrix *out) {
  out->encoding.has_zeros = true;
  TRY(module_take(from, zeros_name, KIND(I8) | FLOAT_KINDS, out->scales.size, &out->zeros));
  for (int row = 0; row < out->zeros.size.rows; row++) {
    for (int group = 0; group < out->zeros.size.columns; group++) {
      float zero = grid_value(&out->zeros, row, group);
      if (zero == floorf(zero) && zero >= -middle(out) && zero < middle(out)) continue;
      return tensor_context(out->zeros.from,
                            failure(STATUS_INVALID_ARGUMENT, "%g is not a zero point of %d bits",
                                    zero, out->encoding.code_bits));
    }
  }
  return ok();
}

// Whether every scheme in the config has this value under a key. Schemes are not matched to
// modules, so only then is it certain that this module needs a tensor.
static bool all_schemes_have(const module *from, const char *key,
                             bool (*is_value)(const json_t *)) {
  json_t *groups = json_object_get(from->tensors->source->quantization.keys, "config_groups");
  const char *name;
  json_t *group;
  json_object_foreach(groups, name, group) {
    if (!is_value(json_object_get(json_object_get(group, "weights"), key))) return false;
  }
  return json_object_size(groups) > 0;
}

static bool is_false(const json_t *value) {
  return json_is_false(value);
}

static bool is_by_group(const json_t *order) {
  const char *name = json_string_value(order);
  return name && (!strcmp(name, "group") || !strcmp(name, "dynamic"));
}

static status bind(const module *from, stored_matrix *out) {
  bool packed = tensor_is(module_find(from, codes_name(from)), KIND(I32));
  int bits = 8;
  if (packed) TRY(find_code_bits(from, &bits));
  out->format = packed ? "packed integers" : "INT8";
  out->encoding.code = NUMBER_UNSIGNED;
  out->lower = lower;
  TRY(take_codes(from, packed ? KIND(I32) : KIND(I8), bits, out));
  TRY(take_column_groups(from, "weight_g_idx", all_schemes_have(from, "actorder", is_by_group),
                         out));

  const tensor *zeros = module_find(from, zeros_name);
  bool asymmetric = zeros || all_schemes_have(from, "symmetric", is_false);
  TRY(take_scales(from, FLOAT_KINDS, asymmetric, out));
  if (tensor_is(zeros, KIND(I32))) return take_packed_zeros(from, zeros_name, out);
  if (asymmetric) return take_unpacked_zeros(from, out);
  out->encoding.zero = middle(out);
  return ok();
}

const weight_format compressed_integer_format = {recognizes, bind};
