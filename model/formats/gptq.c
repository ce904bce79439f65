// GPTQ: W = (q - zero) * scale, with every tensor transposed. Codes are packed along the inputs,
// zeros along the outputs, and g_idx gives each input's group. Version 1 stores each zero less one.

#include "base/numbers.h"
#include "model/formats/integers.h"

static bool recognizes(const module *from) {
  return module_find(from, "qweight");
}

static uint32_t zero_of(const stored_matrix *self, int row, int group) {
  int bits = self->encoding.code_bits;
  uint32_t mask = (1U << bits) - 1;
  if (!self->zeros_less_one || 32 % bits) {
    return (grid_field(&self->zeros, bits, row, group) + self->zeros_less_one) & mask;
  }
  // The ones were taken from a whole word at once, so a zero of 0 borrowed from its neighbour.
  uint32_t word = grid_word(&self->zeros, row * bits / 32, group) + UINT32_MAX / mask;
  return word >> row * bits % 32 & mask;
}

static void lower(const stored_matrix *self, int first_row, int row_count, planes out) {
  lower_by_copying(self, first_row, row_count, out);
  lower_zeros(self, first_row, row_count, out, zero_of);
}

static status read_version(const document *settings, stored_matrix *out) {
  const char *key =
      json_object_get(settings->keys, "checkpoint_format") ? "checkpoint_format" : "format";
  const char *name = json_string_value(json_object_get(settings->keys, key));
  out->zeros_less_one = !name || !strcmp(name, "gptq");
  if (out->zeros_less_one || !strcmp(name, "gptq_v2")) return ok();
  return failure(STATUS_UNIMPLEMENTED, "%s: %s is %s, but only gptq and gptq_v2 are supported",
                 settings->file, key, name);
}

// Symmetric zeros are known beforehand, so they show a file that is labelled with the wrong
// version.
static status check_version(const json_t *settings, int rows, const stored_matrix *self) {
  if (!json_is_true(json_object_get(settings, "sym"))) return ok();
  uint32_t mislabelled = (1U << (self->encoding.code_bits - 1)) + (self->zeros_less_one ? 1 : -1);
  for (int row = 0; row < MIN(rows, 32); row++) {
    if (zero_of(self, row, 0) != mislabelled) return ok();
  }
  return tensor_context(
      self->zeros.from,
      failure(STATUS_INVALID_ARGUMENT, "its zeros are off by one: checkpoint_format should be %s",
              self->zeros_less_one ? "gptq_v2" : "gptq"));
}

static status bind(const module *whole, stored_matrix *out) {
  const document *settings = &whole->tensors->source->quantization;
  module from = *whole;
  from.transposed = true;
  int bits;
  TRY(read_version(settings, out));
  TRY(find_code_bits(&from, &bits));
  out->format = "GPTQ";
  out->encoding.code = NUMBER_UNSIGNED;
  out->lower = lower;
  TRY(take_codes(&from, KIND(I32), bits, out));
  TRY(take_scales(&from, FLOAT_KINDS, true, out));
  TRY(take_packed_zeros(&from, "qzeros", out));
  TRY(take_column_groups(&from, "g_idx", json_is_true(json_object_get(settings->keys, "desc_act")),
                         out));
  return check_version(settings->keys, from.rows, out);
}

const weight_format gptq_format = {recognizes, bind};
