// What each quantizer declares of activations. Only E4M3 counts: all else is left unquantized.

#include "model/formats/settings.h"

static void declare(activation_schemes *self, weight_kind weights, activation_kind inputs) {
  bool disagrees = self->is_stated[weights] && self->kinds[weights] != inputs;
  self->kinds[weights] = disagrees ? ACTIVATIONS_UNQUANTIZED : inputs;
  self->is_stated[weights] = true;
}

static json_int_t integer(const json_t *settings, const char *key) {
  return json_integer_value(json_object_get(settings, key));
}

// compressed-tensors and Quark have nearly the same words for the numbers that share a scale. A
// dynamic scale for the whole tensor is taken for each token, or a batch would change its results.
static activation_kind fp8_inputs(const json_t *inputs, const char *strategy, bool dynamic) {
  if (json_is_false(json_object_get(inputs, "symmetric"))) return ACTIVATIONS_UNQUANTIZED;
  if (IS_ONE_OF(strategy, "tensor", "per_tensor") && !dynamic) return ACTIVATIONS_FP8_STATIC;
  if (!dynamic) return ACTIVATIONS_UNQUANTIZED;
  if (IS_ONE_OF(strategy, "token", "per_channel", "*tensor")) return ACTIVATIONS_FP8_PER_TOKEN;
  bool by_group = IS_ONE_OF(strategy, "group", "per_group");
  return by_group && integer(inputs, "group_size") == ACTIVATION_GROUP ? ACTIVATIONS_FP8_PER_GROUP
                                                                       : ACTIVATIONS_UNQUANTIZED;
}

static weight_kind fp8_weights(const char *strategy) {
  return IS_ONE_OF(strategy, "*group", "*block") ? WEIGHTS_FP8_BY_BLOCK : WEIGHTS_FP8_BY_ROW;
}

static void read_compressed_tensors(activation_schemes *self, const json_t *scheme) {
  const json_t *weights = json_object_get(scheme, "weights");
  const json_t *inputs = json_object_get(scheme, "input_activations");
  if (!json_is_object(weights)) return;
  weight_kind kind = !IS_ONE_OF(setting_text(weights, "type"), "float") ? WEIGHTS_INTEGER
                     : integer(weights, "num_bits") == 4
                         ? WEIGHTS_FP4
                         : fp8_weights(setting_text(weights, "strategy"));
  bool is_fp8 =
      IS_ONE_OF(setting_text(inputs, "type"), "float") && integer(inputs, "num_bits") == 8;
  bool dynamic = json_is_true(json_object_get(inputs, "dynamic"));
  declare(self, kind,
          is_fp8 ? fp8_inputs(inputs, setting_text(inputs, "strategy"), dynamic)
                 : ACTIVATIONS_UNQUANTIZED);
}

static void read_quark(activation_schemes *self, const json_t *scheme) {
  const json_t *weights = json_object_get(scheme, "weight");
  const json_t *inputs = json_object_get(scheme, "input_tensors");
  if (json_is_array(weights)) weights = json_array_get(weights, 0);  // The rest are for scales.
  const char *type = setting_text(weights, "dtype");
  if (!IS_ONE_OF(type, "fp4", "fp8*", "int*")) return;
  weight_kind kind = IS_ONE_OF(type, "int*")  ? WEIGHTS_INTEGER
                     : IS_ONE_OF(type, "fp4") ? WEIGHTS_FP4
                                              : fp8_weights(setting_text(weights, "qscheme"));
  bool dynamic = json_is_true(json_object_get(inputs, "is_dynamic"));
  declare(self, kind,
          IS_ONE_OF(setting_text(inputs, "dtype"), "fp8_e4m3")
              ? fp8_inputs(inputs, setting_text(inputs, "qscheme"), dynamic)
              : ACTIVATIONS_UNQUANTIZED);
}

static void read_model_optimizer(activation_schemes *self, const json_t *scheme) {
  const char *name = setting_text(scheme, "quant_algo");
  if (IS_ONE_OF(name, "FP8")) {
    declare(self, WEIGHTS_FP8_BY_ROW, ACTIVATIONS_FP8_STATIC);
  } else if (IS_ONE_OF(name, "FP8_PER_CHANNEL_PER_TOKEN")) {
    declare(self, WEIGHTS_FP8_BY_ROW, ACTIVATIONS_FP8_PER_TOKEN);
  } else if (IS_ONE_OF(name, "*FP4*")) {
    declare(self, WEIGHTS_FP4,
            IS_ONE_OF(name, "W4A8_*_FP8") ? ACTIVATIONS_FP8_STATIC : ACTIVATIONS_UNQUANTIZED);
  }
}

// Schemes lie at several depths.
static void read_all(activation_schemes *self, json_t *settings,
                     void (*read)(activation_schemes *, const json_t *)) {
  const char *key;
  json_t *inner;
  read(self, settings);
  json_object_foreach(settings, key, inner) read_all(self, inner, read);
}

static void read_fp8(activation_schemes *self, const json_t *settings) {
  const char *scheme = setting_text(settings, "activation_scheme");
  const json_t *block = json_object_get(settings, "weight_block_size");
  bool by_block = json_is_array(block), dynamic = !scheme || IS_ONE_OF(scheme, "dynamic");
  weight_kind weights = by_block ? WEIGHTS_FP8_BY_BLOCK : WEIGHTS_FP8_BY_ROW;
  if (IS_ONE_OF(scheme, "static")) {
    declare(self, weights, ACTIVATIONS_FP8_STATIC);
  } else if (dynamic && !by_block) {
    declare(self, weights, ACTIVATIONS_FP8_PER_TOKEN);
  } else if (dynamic && json_integer_value(json_array_get(block, 1)) == ACTIVATION_GROUP) {
    declare(self, weights, ACTIVATIONS_FP8_PER_GROUP);
  }
}

activation_schemes activation_schemes_read(json_t *settings) {
  activation_schemes self = {0};
  const char *method = setting_text(settings, "quant_method");
  if (IS_ONE_OF(method, "fp8")) read_fp8(&self, settings);
  if (IS_ONE_OF(method, "compressed-tensors")) read_all(&self, settings, read_compressed_tensors);
  if (IS_ONE_OF(method, "quark")) read_all(&self, settings, read_quark);
  if (!method || IS_ONE_OF(method, "modelopt*")) read_all(&self, settings, read_model_optimizer);
  return self;
}

activation_kind activation_schemes_find(const activation_schemes *self, const encoding *weights) {
  if (weights->code == NUMBER_UNSIGNED) return self->kinds[WEIGHTS_INTEGER];
  if (weights->code == NUMBER_E2M1) return self->kinds[WEIGHTS_FP4];
  if (weights->code_bits != 8) return ACTIVATIONS_UNQUANTIZED;
  return self->kinds[weights->group ? WEIGHTS_FP8_BY_BLOCK : WEIGHTS_FP8_BY_ROW];
}
