#include "model/generation.h"

#include <float.h>

// Leaves `out` alone if the key is absent or null.
static status read_number(const document *from, const char *key, double low, double high,
                          float *out) {
  const json_t *value = json_object_get(from->keys, key);
  if (!value || json_is_null(value)) return ok();
  double number = json_number_value(value);
  if (!json_is_number(value) || number < low || number > high) {
    return failure(STATUS_INVALID_ARGUMENT, "%s: %s must be a number from %g to %g", from->file,
                   key, low, high);
  }
  *out = (float)number;
  return ok();
}

static status read_sampling(const document *from, sampling *out) {
  *out = (sampling){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
  float top_k = 0;
  TRY(read_number(from, "temperature", 0, FLT_MAX, &out->temperature));
  TRY(read_number(from, "top_k", -1, 1 << 30, &top_k));
  TRY(read_number(from, "top_p", FLT_MIN, 1, &out->top_p));
  TRY(read_number(from, "min_p", 0, 1, &out->min_p));
  TRY(read_number(from, "repetition_penalty", FLT_MIN, FLT_MAX, &out->repetition_penalty));
  out->top_k = top_k > 0 ? (int32_t)top_k : 0;
  if (json_is_false(json_object_get(from->keys, "do_sample"))) out->temperature = 0;
  return ok();
}

static status read_end_tokens(const json_t *ids, const char *file, model *self) {
  size_t count = json_is_array(ids) ? json_array_size(ids) : 1;
  for (size_t i = 0; i < count; i++) {
    const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
    if (!json_is_integer(id) || count > END_TOKEN_LIMIT) {
      return failure(STATUS_INVALID_ARGUMENT,
                     "%s: eos_token_id must be an id, or a list of up to %d", file,
                     END_TOKEN_LIMIT);
    }
    json_int_t token = json_integer_value(id);
    bool can_occur = token >= 0 && token < self->description.vocabulary;
    if (can_occur) self->end_tokens[self->end_token_count++] = (int32_t)token;
  }
  return ok();
}

status read_generation(const checkpoint *source, model *self) {
  const document *config = &source->config;
  TRY(read_sampling(&source->generation, &self->default_sampling));
  const document places[] = {
      source->generation, *config, {json_object_get(config->keys, "text_config"), config->file}};
  for (size_t i = 0; i < COUNT_OF(places); i++) {
    const json_t *ids = json_object_get(places[i].keys, "eos_token_id");
    if (ids && !json_is_null(ids)) return read_end_tokens(ids, places[i].file, self);
  }
  return ok();
}
