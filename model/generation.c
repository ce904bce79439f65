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

// Settings of transformers and llama.cpp that change replies, and that Sheaf lacks.
static const struct {
  const char *key;
  double neutral;  // the number that turns it off, as do null, false and an empty list
} unsupported[] = {
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"dola_layers", 0},
    {"guidance_scale", 1},
    {"typical_p", 1},
    {"top_h", 0},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"exponential_decay_length_penalty", 0},
    {"begin_suppress_tokens", -1},
    {"forced_bos_token_id", -1},
    {"forced_eos_token_id", -1},
    {"force_words_ids", -1},
    {"sequence_bias", 0},
    {"stop_strings", 0},
    {"token_healing", 0},
    {"watermarking_config", 0},
    {"general.sampling.mirostat", 0},
    {"general.sampling.xtc_probability", 0},
    {"general.sampling.penalty_last_n", -1},
    {"general.sampling.sequence", 0},
};

// Older folders have no generation config, and keep its keys in the config.
static const document *settings_of(const checkpoint *source) {
  return source->generation.keys ? &source->generation : &source->config;
}

void model_override_generation(checkpoint *source, json_t *settings) {
  if (!source->generation.keys) {
    source->generation = (document){json_copy(source->config.keys), source->config.file};
  }
  json_object_update(source->generation.keys, settings);
}

static status refuse(const document *from, const char *key, const char *which) {
  return failure(STATUS_UNIMPLEMENTED,
                 "%s: %s%s is not supported; to do without it, use --override-generation-config "
                 "'{\"%s\": null}'",
                 from->file, key, which, key);
}

// The id of a bad word that is one token, or NULL.
static const json_t *only_id(const json_t *word) {
  const json_t *id = json_array_get(word, 0);
  return json_array_size(word) == 1 && json_is_integer(id) ? id : NULL;
}

status model_check_generation(const checkpoint *source) {
  const document *from = settings_of(source);
  const json_t *words = json_object_get(from->keys, "bad_words_ids");
  for (size_t i = 0; i < json_array_size(words); i++) {
    if (!only_id(json_array_get(words, i))) {
      return refuse(from, "bad_words_ids", " with more than one token in a word");
    }
  }
  for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
    const json_t *value = json_object_get(from->keys, unsupported[i].key);
    bool is_off = !value || json_is_null(value) || json_is_false(value) ||
                  (json_is_array(value) && !json_array_size(value)) ||
                  (json_is_number(value) && json_number_value(value) == unsupported[i].neutral);
    if (!is_off) return refuse(from, unsupported[i].key, "");
  }
  return ok();
}

// A key's value, from the generation config, or else the config, or else its `text_config`.
static document find_setting(const checkpoint *source, const char *key) {
  const document *config = &source->config;
  const document places[] = {
      source->generation, *config, {json_object_get(config->keys, "text_config"), config->file}};
  for (size_t i = 0; i < COUNT_OF(places); i++) {
    json_t *value = json_object_get(places[i].keys, key);
    if (value && !json_is_null(value)) return (document){value, places[i].file};
  }
  return (document){0};
}

static bool is_end_token(const model *self, int64_t token) {
  for (int i = 0; i < self->end_token_count; i++) {
    if (self->end_tokens[i] == token) return true;
  }
  return false;
}

static bool can_occur(const model *self, int64_t token) {
  return token >= 0 && token < self->description.vocabulary;
}

status model_add_end_token(model *self, int64_t token) {
  if (!can_occur(self, token) || is_end_token(self, token)) return ok();
  if (self->end_token_count == END_TOKEN_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT, "there are over %d end tokens", END_TOKEN_LIMIT);
  }
  self->end_tokens[self->end_token_count++] = (int32_t)token;
  return ok();
}

static status read_end_tokens(document ids, model *self) {
  bool is_list = json_is_array(ids.keys);
  for (size_t i = 0; i < (is_list ? json_array_size(ids.keys) : ids.keys != NULL); i++) {
    const json_t *id = is_list ? json_array_get(ids.keys, i) : ids.keys;
    if (!json_is_integer(id)) {
      return failure(STATUS_INVALID_ARGUMENT, "%s: eos_token_id must be an id, or a list of ids",
                     ids.file);
    }
    TRY(with_context(model_add_end_token(self, json_integer_value(id)), "%s: eos_token_id",
                     ids.file));
  }
  return ok();
}

static status mark_suppressed(document ids, const model *self, bool *suppressed) {
  bool valid = !ids.keys || json_is_array(ids.keys);
  for (size_t i = 0; valid && i < json_array_size(ids.keys); i++) {
    const json_t *id = json_array_get(ids.keys, i);
    valid = json_is_integer(id);
    if (valid && can_occur(self, json_integer_value(id))) suppressed[json_integer_value(id)] = true;
  }
  if (valid) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "%s: suppress_tokens must be a list of ids", ids.file);
}

// A bad word of one token is a suppressed token. As in transformers, an end token cannot be one.
static void mark_bad_words(const document *from, const model *self, bool *suppressed) {
  const json_t *words = json_object_get(from->keys, "bad_words_ids");
  for (size_t i = 0; i < json_array_size(words); i++) {
    const json_t *id = only_id(json_array_get(words, i));
    json_int_t token = id ? json_integer_value(id) : -1;
    if (can_occur(self, token) && !is_end_token(self, token)) suppressed[token] = true;
  }
}

static status read_suppressed(const checkpoint *source, const document *settings, model *self) {
  int vocabulary = self->description.vocabulary;
  bool *suppressed = NEW_ARRAY(bool, vocabulary);
  status result = mark_suppressed(find_setting(source, "suppress_tokens"), self, suppressed);
  mark_bad_words(settings, self, suppressed);
  for (int32_t token = 0; token < vocabulary; token++) {
    if (suppressed[token]) ARRAY_PUSH(&self->suppressed_tokens, token);
  }
  free(suppressed);
  if (self->suppressed_tokens.count < (size_t)vocabulary) return result;
  return failure(STATUS_INVALID_ARGUMENT, "%s: suppress_tokens leaves no token to draw",
                 settings->file);
}

status read_generation(const checkpoint *source, model *self) {
  const document *settings = settings_of(source);
  TRY(read_sampling(settings, &self->default_sampling));
  TRY(read_end_tokens(find_setting(source, "eos_token_id"), self));
  return read_suppressed(source, settings, self);
}
