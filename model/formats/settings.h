// A quantizer's settings: its `quantization_config`, or its file beside the config.
#pragma once

#include "checkpoint/checkpoint.h"
#include "model/weights/weights.h"

// Whether the text is there and matches one of these shell patterns, in any case.
#define IS_ONE_OF(text, ...) matches_any((const char *const[]){__VA_ARGS__, NULL}, text)
bool matches_any(const char *const *patterns, const char *text);

// The string under a key, or NULL.
const char *setting_text(const json_t *settings, const char *key);

// Refuses, by name, any setting that gives the tensors another meaning than their shapes suggest.
MUST_USE status settings_check(const document *settings);

// Schemes are told apart by their weights, since no list of modules is matched.
typedef enum {
  WEIGHTS_FP8_BY_ROW,  // a scale for the tensor or for each channel
  WEIGHTS_FP8_BY_BLOCK,
  WEIGHT_KIND_COUNT,
} weight_kind;

// The activation quantization for each kind of FP8 weights. If schemes disagree, there is none.
typedef struct {
  bool is_stated[WEIGHT_KIND_COUNT];
  activation_kind kinds[WEIGHT_KIND_COUNT];
} activation_schemes;

activation_schemes activation_schemes_read(json_t *settings);
activation_kind activation_schemes_find(const activation_schemes *self, const encoding *weights);
