// Reads which activation quantization each quantizer declares for FP8 weights. Only E4M3 counts.
//
// Inputs declared with one scale for the whole tensor get one for each token instead. That is at
// least as exact, clips nothing that calibration missed, and keeps a token's results independent of
// its batch.

#include "model/formats/settings.h"

static void declare(activation_schemes *self, weight_kind weights, activation_kind inputs) {
  bool disagrees = self->is_stated[weights] && self->kinds[weights] != inputs;
  self->kinds[weights] = disagrees ? ACTIVATIONS_UNQUANTIZED : inputs;
  self->is_stated[weights] = true;
}

static json_int_t integer(const json_t *settings, const char *key) {
  return json_integer_value(json_object_get(settings, key));
}

// compressed-tensors and Quark have nearly the same words for the numbers that share a scale.
static activation_kind fp8_inputs(const json_t *inputs, const char *strategy, bool dynamic) {
  if (IS_ONE_OF(strategy, "*tensor")) return ACTIVATIONS_FP8_PER_TOKEN;
  if (!dynamic) return ACTIVATIONS_UNQUANTIZED;
  if (IS_ONE_OF(strategy, "token", "per_channel")) return ACTIVATIONS_FP8_PER_TOKEN;
  bool by_group =
      IS_ONE_OF(strategy, "*group") && integer(inputs, "group_size") == ACTIVATION_GROUP;
  return by_group ? ACTIVATIONS_FP8_PER_GROUP : ACTIVATIONS_UNQUANTIZED;
}

static weight_kind fp8_weights(const char *strategy) {
  return IS_ONE_OF(strategy, "*group", "*block") ? WEIGHTS_FP8_BY_BLOCK : WEIGHTS_FP8_BY_ROW;
}

static bool is_float8(const json_t *numbers) {
  return IS_ONE_OF(setting_text(numbers, "type"), "float") && integer(numbers, "num_bits") == 8;
}

static void read_compressed_tensors(activation_schemes *self, const json_t *scheme) {
  const json_t *weights = json_object_get(scheme, "weights");
  const json_t *inputs = json_object_get(scheme, "input_activations");
  if (!is_float8(weights)) return;
  bool dynamic = json_is_true(json_object_get(inputs, "dynamic"));
  declare(self, fp8_weights(setting_text(weights, "strategy")),
          is_float8(inputs) ? fp8_inputs(inputs, setting_text(inputs, "strategy"), dynamic)
                            : ACTIVATIONS_UNQUANTIZED);
}

static void read_quark(activation_schemes *self, const json_t *scheme) {
  const json_t *weights = json_object_get(scheme, "weight");
  const json_t *inputs = json_object_get(scheme, "input_tensors");
  if (!IS_ONE_OF(setting_text(weights, "dtype"), "fp8_e4m3")) return;
  bool dynamic = json_is_true(json_object_get(inputs, "is_dynamic"));
  declare(self, fp8_weights(setting_text(weights, "qscheme")),
          IS_ONE_OF(setting_text(inputs, "dtype"), "fp8_e4m3")
              ? fp8_inputs(inputs, setting_text(inputs, "qscheme"), dynamic)
              : ACTIVATIONS_UNQUANTIZED);
}

static void read_model_optimizer(activation_schemes *self, const json_t *scheme) {
  if (IS_ONE_OF(setting_text(scheme, "quant_algo"), "FP8", "FP8_PER_CHANNEL_PER_TOKEN")) {
    declare(self, WEIGHTS_FP8_BY_ROW, ACTIVATIONS_FP8_PER_TOKEN);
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
  if (IS_ONE_OF(scheme, "static") || (dynamic && !by_block)) {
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
  activation_kind kind = self->kinds[weights->group ? WEIGHTS_FP8_BY_BLOCK : WEIGHTS_FP8_BY_ROW];
  bool suits = weights->code == NUMBER_E4M3 && activations_suit(kind, weights);
  return suits ? kind : ACTIVATIONS_UNQUANTIZED;
}
