#include "model/formats/tensor_index.h"

#include <fnmatch.h>
#include <string.h>

static const char *const known_methods[] = {
    "",      "awq",   "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt*", "mxfp4",
    "mxfp8", "quark",
};

// Tensors that play no part in what Sheaf computes.
static const char *const idle_tensors[] = {
    // Activations are not quantized, and an FP8 KV cache has no scales.
    "*[._]input_scale",
    "*[._]input_global_scale",
    "*[._]input_zero_point",
    "*[._]activation_scale",
    "*.output_scale",
    "*.[qkv]_scale",
    "*.kv_scale",
    "*.prob_scale",
    "*.[qkv]_zero_point",
    "*_proj.[kv]_bias",
    // These repeat the config.
    "*.weight_shape",
    "*.rotary_emb.inv_freq",
    "rope_freqs.weight",
    // Other senses, and draft heads.
    "*vision*",
    "*visual.*",
    "*audio*",
    "*multi_modal_projector.*",
    "mtp.*",
};

// Some quantizers write these for every module, as zeros where there are none.
static const char *const idle_if_zero[] = {"*.bias", "*.weight_zero_point"};

static bool matches_any(const char *const *patterns, size_t count, const char *text) {
  for (size_t i = 0; i < count; i++) {
    if (!fnmatch(patterns[i], text, FNM_CASEFOLD)) return true;
  }
  return false;
}

#define IS_ONE_OF(text, ...) \
  matches_any((const char *[]){__VA_ARGS__}, COUNT_OF(((const char *[]){__VA_ARGS__})), text)

static void add_block(tensor_index *self, json_int_t rows, json_int_t columns) {
  enum { SIDE_LIMIT = 1 << 20 };
  if (rows < 1 || rows > SIDE_LIMIT || columns < 1 || columns > SIDE_LIMIT) return;
  for (int i = 0; i < self->block_count; i++) {
    if (self->blocks[i].rows == rows && self->blocks[i].columns == columns) return;
  }
  if (self->block_count < STATED_LIMIT) self->blocks[self->block_count++] = (extent){rows, columns};
}

static void add_stated_block(tensor_index *self, const json_t *shape) {
  if (json_is_string(shape)) {  // such as "128x128"
    char *rest;
    long rows = strtol(json_string_value(shape), &rest, 10);
    if (*rest == 'x') add_block(self, rows, strtol(rest + 1, NULL, 10));
  }
  add_block(self, json_integer_value(json_array_get(shape, 0)),
            json_integer_value(json_array_get(shape, 1)));
}

static void note_scheme(tensor_index *self, const char *name) {
  if (!name) return;
  self->whole_rows |= IS_ONE_OF(name, "*channel*", "*tensor", "fp8", "w8a16");
  if (IS_ONE_OF(name, "fp8_pb_wo")) add_block(self, 128, 128);
}

// Each producer has its own words for the same few facts, and its own nesting.
static void gather_statements(tensor_index *self, json_t *settings) {
  const char *key;
  json_t *value;
  json_object_foreach(settings, key, value) {
    json_int_t number = json_integer_value(value);
    if (json_is_object(value)) {
      gather_statements(self, value);
    } else if (IS_ONE_OF(key, "bits", "num_bits", "w_bit")) {
      if (number > 0 && number <= 8) self->code_widths |= 1U << number;
    } else if (IS_ONE_OF(key, "group_size", "q_group_size")) {
      add_block(self, 1, number);
      self->whole_rows |= number == -1;
    } else if (IS_ONE_OF(key, "weight_block_size", "block_structure")) {
      add_stated_block(self, value);
    } else if (IS_ONE_OF(key, "strategy", "qscheme", "quant_algo")) {
      note_scheme(self, json_string_value(value));
    }
  }
}

static status check_method(const tensor_index *self) {
  const json_t *settings = self->source->quantization.keys;
  if (!matches_any(known_methods, COUNT_OF(known_methods), self->method)) {
    return failure(STATUS_UNIMPLEMENTED, "quant_method %s is not supported", self->method);
  }
  if (json_object_size(json_object_get(settings, "transform_config"))) {
    return failure(STATUS_UNIMPLEMENTED, "a transform_config is not supported");
  }
  const char *sparsity =
      json_string_value(json_object_get(json_object_get(settings, "sparsity_config"), "format"));
  if (sparsity && strcmp(sparsity, "dense") != 0) {
    return failure(STATUS_UNIMPLEMENTED, "sparsity_config: format %s is not supported", sparsity);
  }
  return ok();
}

status tensor_index_init(tensor_index *self, const checkpoint *source) {
  const document *settings = &source->quantization;
  const char *method = json_string_value(json_object_get(settings->keys, "quant_method"));
  *self = (tensor_index){.source = source,
                         .used = NEW_ARRAY(bool, source->tensors.count),
                         .method = method ? method : ""};
  gather_statements(self, settings->keys);
  return with_context(check_method(self), "%s", settings->file);
}

void tensor_index_deinit(tensor_index *self) {
  free(self->used);
}

void tensor_index_mark_used(tensor_index *self, const tensor *used) {
  self->used[used - self->source->tensors.items] = true;
}

static bool is_zero(const tensor *values) {
  for (size_t i = 0; i < values->size_bytes; i++) {
    if (values->bytes[i]) return false;
  }
  return true;
}

status tensor_index_check_all_used(const tensor_index *self) {
  for (size_t i = 0; i < self->source->tensors.count; i++) {
    const tensor *left = &self->source->tensors.items[i];
    if (self->used[i] || matches_any(idle_tensors, COUNT_OF(idle_tensors), left->key)) continue;
    if (matches_any(idle_if_zero, COUNT_OF(idle_if_zero), left->key) && is_zero(left)) continue;
    return tensor_context(left, failure(STATUS_UNIMPLEMENTED,
                                        "the model that the config describes has no use for it, "
                                        "and leaving it out could change the results"));
  }
  return ok();
}
