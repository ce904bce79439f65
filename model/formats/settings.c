#include "model/formats/settings.h"

#include <fnmatch.h>
#include <string.h>

#include "base/numbers.h"

bool matches_any(const char *const *patterns, const char *text) {
  for (; text && *patterns; patterns++) {
    if (!fnmatch(*patterns, text, FNM_CASEFOLD)) return true;
  }
  return false;
}

const char *setting_text(const json_t *settings, const char *key) {
  return json_string_value(json_object_get(settings, key));
}

// A key at any depth, and the values that it may have besides null, false and an empty object.
typedef struct {
  const char *method;  // a pattern for the quant_method
  const char *key;
  const char *allowed[12];  // patterns
} rule;

static const rule rules[] = {
    {"*",
     "quant_method",
     {"", "auto-round", "awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt*",
      "mxfp4", "mxfp8", "quark"}},

    // These leave work for run time: a rotation of the inputs, or a low-rank correction.
    {"*", "transform_config", {NULL}},
    {"*", "rotation", {NULL}},
    {"*", "rotation_config", {NULL}},
    {"*", "spinquant_config", {NULL}},
    {"*", "adapter", {NULL}},

    // These name other layouts or other numbers, which may come in tensors of the same shapes.
    {"", "mode", {"affine", "mxfp4", "mxfp8", "nvfp4"}},
    {"*",
     "quant_algo",
     {"fp8*", "*nvfp4*", "*mxfp[48]*", "w8a*", "int8*", "mixed_precision", "bf16", "fp16", "none"}},
    {"*",
     "data_type",
     {"int*", "rtn_int*", "fp", "fp8*", "fp16", "fp32", "float*", "bf*", "mx_fp*", "nv_fp*"}},
    {"*", "is_marlin_format", {NULL}},
    {"auto-round",
     "packing_format",
     {"auto", "auto_round", "auto_round:*gptq", "auto_round:gptqmodel", "auto_round:*awq",
      "auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static", "auto_round:fake",
      "*mlx"}},
    {"awq", "format", {"gemm"}},
    {"awq", "checkpoint_format", {"gemm"}},
    {"compressed-tensors",
     "format",
     {"dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized",
      "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"}},
    {"fp8", "weight_scale_semantics", {NULL}},  // GPTQModel's, whose weight_scale_inv divides
    {"quark", "dtype", {"fp4", "fp8_e4m3", "fp8_e5m2", "int8", "bfloat16", "float16"}},
    {"quark", "scale_format", {"e8m0", "e4m3", "float32"}},
};

static bool is_unset(const json_t *value) {
  return json_is_null(value) || json_is_false(value) ||
         (json_is_object(value) && !json_object_size(value));
}

static status check_key(const char *method, const char *key, const json_t *value) {
  const char *text = json_string_value(value);
  for (const rule *own = rules; own < rules + COUNT_OF(rules) && !is_unset(value); own++) {
    if (strcmp(key, own->key) != 0 || !IS_ONE_OF(method, own->method)) continue;
    if (matches_any(own->allowed, text)) continue;
    return failure(STATUS_UNIMPLEMENTED, "%s%s%s is not supported", key, text ? " " : "",
                   text ? text : "");
  }
  return ok();
}

static status check_value(const char *method, json_t *value, int depth) {
  enum { DEPTH_LIMIT = 16 };
  if (depth > DEPTH_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT, "it is nested more than %d deep", DEPTH_LIMIT);
  }
  size_t index;
  const char *key;
  json_t *inner;
  json_array_foreach(value, index, inner) TRY(check_value(method, inner, depth + 1));

  // Quark's scale for each input has the shape of one for each output, if the matrix is square.
  json_t *axis = json_object_get(value, "ch_axis");
  if (IS_ONE_OF(setting_text(value, "qscheme"), "per_channel") && json_integer_value(axis)) {
    return failure(STATUS_UNIMPLEMENTED,
                   "per_channel with a ch_axis other than 0 is not supported");
  }
  json_object_foreach(value, key, inner) {
    // These tell of the calibration, of activations or of the KV cache.
    if (IS_ONE_OF(key, "meta", "algo_config", "*put_tensors", "softmax_quant_spec", "kv_cache*")) {
      continue;
    }
    TRY(check_key(method, key, inner));
    TRY(with_context(check_value(method, inner, depth + 1), "%s", key));
  }
  return ok();
}

status settings_check(const document *settings) {
  const char *method = setting_text(settings->keys, "quant_method");
  return with_context(check_value(method ? method : "", settings->keys, 0), "%s", settings->file);
}
