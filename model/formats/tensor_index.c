#include "model/formats/tensor_index.h"

#include <string.h>

// Tensors that play no part in what Sheaf computes.
static const char *const idle_tensors[] = {
    // Activations get their scales as they come, and an FP8 KV cache has no scales.
    "*[._]input_scale",
    "*[._]input_scale_2",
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
    "*[._]weight_shape",
    "*_proj_shape",
    "*.rotary_emb.inv_freq",
    "rope_freqs.weight",
    // Other modalities, and draft heads.
    "*vision*",
    "*visual.*",
    "*audio*",
    "*multi_modal_projector.*",
    "*mm_projector.*",
    "mtp.*",
    NULL,
};

// Some quantizers write these for every module, as zeros where there are none.
static const char *const idle_if_zero[] = {"*.bias", "*.weight_zero_point", NULL};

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
      self->whole_rows |= json_is_integer(value) && number <= 0;
    } else if (IS_ONE_OF(key, "weight_block_size", "block_structure", "block_size")) {
      add_stated_block(self, value);
    } else if (IS_ONE_OF(key, "strategy", "qscheme", "quant_algo")) {
      note_scheme(self, json_string_value(value));
    }
  }
}

status tensor_index_init(tensor_index *self, const checkpoint *source) {
  const document *settings = &source->quantization;
  const char *method = setting_text(settings->keys, "quant_method");
  *self = (tensor_index){.source = source,
                         .used = NEW_ARRAY(bool, source->tensors.count),
                         .method = method ? method : "",
                         .activations = activation_schemes_read(settings->keys)};
  gather_statements(self, settings->keys);
  return settings_check(settings);
}

void tensor_index_deinit(tensor_index *self) {
  free(self->used);
}

void tensor_index_mark_used(tensor_index *self, const tensor *used) {
  self->used[used - self->source->tensors.items] = true;
}

void tensor_index_pass_over(tensor_index *self, const char *prefix) {
  size_t length = strlen(prefix);
  for (size_t i = 0; i < self->source->tensors.count; i++) {
    self->used[i] |= !strncmp(self->source->tensors.items[i].key, prefix, length);
  }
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
    if (self->used[i] || matches_any(idle_tensors, left->key)) continue;
    if (matches_any(idle_if_zero, left->key) && is_zero(left)) continue;
    return tensor_context(left, failure(STATUS_UNIMPLEMENTED,
                                        "the model that the config describes has no use for it, "
                                        "and leaving it out could change the results"));
  }
  return ok();
}
