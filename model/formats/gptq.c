// GPTQ: W = (q - zero) * scale, with every tensor transposed. Codes are packed along the inputs,
// zeros along the outputs, and g_idx gives each input's group. AutoRound packs in the same way.

#include "base/numbers.h"
#include "model/formats/integers.h"

static bool recognizes(const module *from) {
  return module_find(from, "qweight");
}

// A word of zero points, with the 1 that GPTQModel subtracted from each field added back.
static uint32_t restored_word(const stored_matrix *self, int word, int group) {
  static const uint32_t three_bits[] = {0x24924924, 0x92492492, 0x49249249};
  int bits = self->encoding.code_bits;
  uint32_t taken = bits == 3 ? three_bits[word % 3] : UINT32_MAX / ((1U << bits) - 1);
  return grid_word(&self->zeros, word, group) + taken;
}

static uint32_t zero_of(const stored_matrix *self, int row, int group) {
  int bits = self->encoding.code_bits;
  uint32_t mask = (1U << bits) - 1;
  if (self->zeros_stored == ZEROS_BY_WORD) {
    uint64_t words = restored_word(self, row * bits / 32, group);
    words |= (uint64_t)restored_word(self, (row * bits + bits - 1) / 32, group) << 32;
    return words >> row * bits % 32 & mask;
  }
  uint32_t zero = grid_field(&self->zeros, bits, row, group);
  zero += self->zeros_stored != ZEROS_AS_THEY_ARE;
  return self->zeros_stored == ZEROS_UNWRAPPED ? zero : zero & mask;
}

static void lower(const stored_matrix *self, int first_row, int row_count, planes out) {
  lower_by_copying(self, first_row, row_count, out);
  lower_zeros(self, first_row, row_count, out, zero_of);
}

// The release that wrote the checkpoint, as 100 major + minor, or -1 if GPTQModel did not.
static long gptqmodel_release(const json_t *settings) {
  static const char prefix[] = "gptqmodel:";
  const json_t *listed = json_object_get(json_object_get(settings, "meta"), "quantizer");
  for (size_t i = 0; i < MAX(json_array_size(listed), 1); i++) {
    const char *name =
        json_string_value(json_is_array(listed) ? json_array_get(listed, i) : listed);
    if (!name || strncasecmp(name, prefix, strlen(prefix)) != 0) continue;
    char *rest;
    uint16_t major = strtoul(name + strlen(prefix), &rest, 10);
    return 100L * major + (*rest == '.' ? (uint16_t)strtoul(rest + 1, NULL, 10) : 0);
  }
  return -1;
}

// The convention by which the producer reads its own checkpoint: GPTQModel, AutoRound or AutoGPTQ.
static zero_convention version_1_convention(const json_t *settings, int bits) {
  enum { WRAPS_3_BITS = 601 };  // from this release on
  long release = gptqmodel_release(settings);
  if (release >= 0) return bits == 3 && release >= WRAPS_3_BITS ? ZEROS_WRAPPED : ZEROS_BY_WORD;
  bool is_auto_round = IS_ONE_OF(setting_text(settings, "provider"), "*auto-round") ||
                       json_object_get(settings, "autoround_version");
  return is_auto_round || bits == 3 ? ZEROS_UNWRAPPED : ZEROS_WRAPPED;
}

// Symmetric zero points have a known value, so they reveal a file that names the wrong version.
static status check_version(const json_t *settings, int rows, const stored_matrix *self) {
  if (!json_is_true(json_object_get(settings, "sym"))) return ok();
  bool is_v1 = self->zeros_stored != ZEROS_AS_THEY_ARE;
  uint32_t mislabelled = (1U << (self->encoding.code_bits - 1)) + (is_v1 ? 1 : -1);
  for (int row = 0; row < MIN(rows, 32); row++) {
    if (zero_of(self, row, 0) != mislabelled) return ok();
  }
  return tensor_context(
      self->zeros.from,
      failure(STATUS_INVALID_ARGUMENT, "its zeros are off by one: checkpoint_format should be %s",
              is_v1 ? "gptq_v2" : "gptq"));
}

static status read_convention(const tensor_index *tensors, int bits, zero_convention *out) {
  const document *settings = &tensors->source->quantization;
  if (IS_ONE_OF(tensors->method, "auto-round")) {
    const char *packing = setting_text(settings->keys, "packing_format");
    *out = IS_ONE_OF(packing, "auto_round", "*:gptqmodel") ? ZEROS_AS_THEY_ARE : ZEROS_UNWRAPPED;
    return ok();
  }
  const char *key =
      json_object_get(settings->keys, "checkpoint_format") ? "checkpoint_format" : "format";
  const char *name = setting_text(settings->keys, key);
  if (name && !IS_ONE_OF(name, "gptq", "gptq_v2")) {
    return failure(STATUS_UNIMPLEMENTED, "%s: %s is %s, but only gptq and gptq_v2 are supported",
                   settings->file, key, name);
  }
  if (bits == 5 || bits == 6) {  // which GPTQModel stores in bit planes, whatever the format
    return failure(STATUS_UNIMPLEMENTED, "%s: bits is %d, but GPTQ is supported at 2, 3, 4 and 8",
                   settings->file, bits);
  }
  *out =
      IS_ONE_OF(name, "gptq_v2") ? ZEROS_AS_THEY_ARE : version_1_convention(settings->keys, bits);
  return ok();
}

static status bind(const module *whole, stored_matrix *out) {
  const document *settings = &whole->tensors->source->quantization;
  module from = *whole;
  from.transposed = true;
  int bits;
  TRY(find_code_bits(&from, &bits));
  TRY(read_convention(from.tensors, bits, &out->zeros_stored));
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
