#include "front/api/settings.h"

#include <limits.h>
#include <math.h>

#include "base/numbers.h"

enum { TOP_LOGPROBS_LIMIT = 20 };

// Each choice gets a copy of the settings. The largest valid stop strings and biases fit in this.
enum { SETTINGS_LIMIT_BYTES = 512 << 10 };

#define READ_REAL(key, field, FIELD)      \
  if (!isnan(real_field(body, key, NAN))) \
  SET_OPTIONAL(rules, SAMPLING, field, FIELD, (float)real_field(body, key, NAN))

static void read_biases(const fields *body, Sheaf__V1__Sampling *rules) {
  fields biases = object_field(body, "logit_bias");
  const char *key;
  json_t *bias;
  json_object_foreach(biases.object, key, bias) {
    char *end;
    long token = strtol(key, &end, 10);
    if (!*key || *end || token < 0 || token > INT32_MAX || !json_is_number(bias)) {
      fields_refuse(body, "logit_bias must map token ids to numbers");
    }
    Sheaf__V1__Sampling__LogitBiasEntry *entry = NEW_MESSAGE(sampling__logit_bias_entry);
    entry->key = (int32_t)token;
    entry->value = (float)json_number_value(bias);
    APPEND_TO(rules, logit_bias, entry);
  }
}

static Sheaf__V1__Sampling *read_sampling(const fields *body) {
  Sheaf__V1__Sampling *rules = NEW_MESSAGE(sampling);
  READ_REAL("temperature", temperature, TEMPERATURE);
  READ_REAL("top_p", top_p, TOP_P);
  READ_REAL("min_p", min_p, MIN_P);
  READ_REAL("repeat_penalty", repetition_penalty, REPETITION_PENALTY);  // llama.cpp's name
  READ_REAL("repetition_penalty", repetition_penalty, REPETITION_PENALTY);
  READ_REAL("presence_penalty", presence_penalty, PRESENCE_PENALTY);
  READ_REAL("frequency_penalty", frequency_penalty, FREQUENCY_PENALTY);
  json_int_t top_k = integer_field(body, "top_k", -1, INT32_MAX, 0);
  if (any_field(body, "top_k")) SET_OPTIONAL(rules, SAMPLING, top_k, TOP_K, MAX(top_k, 0));
  json_int_t seed = integer_field(body, "seed", LLONG_MIN, LLONG_MAX, 0);
  if (any_field(body, "seed")) SET_OPTIONAL(rules, SAMPLING, seed, SEED, (uint64_t)seed);
  read_biases(body, rules);
  return rules;
}

static void read_stops(const fields *body, const char *key, decode_request *request) {
  const json_t *given = any_field(body, key);
  for (size_t i = 0; i < (json_is_array(given) ? json_array_size(given) : 1); i++) {
    const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
    if (is_blank(stop)) continue;
    if (!json_is_string(stop)) fields_refuse(body, "%s must be a string or a list of them", key);
    APPEND_TO(request, stop, copy_string(stop));
  }
  request->stop_token_ids =
      copy_ids(body, list_field(body, "stop_token_ids"), &request->n_stop_token_ids);
}

// Other servers take -1 for no limit.
static void read_max_tokens(const fields *body, const char *key, decode_request *request) {
  if (!any_field(body, key)) return;
  json_int_t most = integer_field(body, key, -1, LLONG_MAX, -1);
  SET_OPTIONAL(request, DECODE_REQUEST, max_tokens, MAX_TOKENS,
               most < 0 ? UINT32_MAX : MIN(most, UINT32_MAX));
}

void read_settings(const fields *body, const char *max_tokens_key, const char *stop_key,
                   generation_request *out) {
  decode_request *request = out->settings;
  request->model = copy_string(string_field(body, "model"));
  request->sampling = read_sampling(body);
  request->ignore_eos = flag_field(body, "ignore_eos", false);
  read_max_tokens(body, max_tokens_key, request);
  request->min_tokens = integer_field(body, "min_tokens", 0, UINT32_MAX, 0);
  read_stops(body, stop_key, request);
  request->priority = (int32_t)integer_field(body, "priority", INT32_MIN, INT32_MAX, 0);
  request->cache_salt = copy_string(string_field(body, "cache_salt"));
  json_int_t budget = integer_field(body, "thinking_token_budget", -1, UINT32_MAX, -1);
  if (budget >= 0) {
    SET_OPTIONAL(request, DECODE_REQUEST, thinking_token_budget, THINKING_TOKEN_BUDGET, budget);
  }
  if (protobuf_c_message_get_packed_size(&request->base) > SETTINGS_LIMIT_BYTES) {
    fields_refuse(body, "model, stop and logit_bias are longer than %d KiB",
                  SETTINGS_LIMIT_BYTES >> 10);
  }
  out->stream = flag_field(body, "stream", false);
  out->hides_reasoning = !flag_field(body, "include_reasoning", true);

  // None of these could change the result.
  fields_accept(
      body, (const char *const[]){"user", "safety_identifier", "metadata", "store", "service_tier",
                                  "prompt_cache_key", "prompt_cache_retention",
                                  "prompt_cache_options", "cache_prompt", "request_id", NULL});
}

void read_openai_settings(const fields *body, generation_request *out) {
  read_settings(body, "max_tokens", "stop", out);
  read_max_tokens(body, "max_completion_tokens", out->settings);
  out->choices_each = (int)integer_field(body, "n", 1, CHOICE_LIMIT, 1);
  out->returns_ids = flag_field(body, "return_token_ids", false);
  fields streaming = object_field(body, "stream_options");
  out->final_usage = flag_field(&streaming, "include_usage", false);
  out->running_usage = flag_field(&streaming, "continuous_usage_stats", false);

  // Hints, which a server is free to leave unused.
  fields_accept(body, (const char *const[]){"verbosity", "prediction", NULL});
  const json_t *modalities = list_field(body, "modalities");
  for (size_t i = 0; i < json_array_size(modalities); i++) {
    if (!is_word(json_array_get(modalities, i), "text")) {
      fields_refuse(body, "the only modality is text");
    }
  }
  // vLLM's options that Sheaf supports only at their defaults, which clients often send explicitly.
  static const struct {
    const char *key;
    bool usual;
  } fixed[] = {{"skip_special_tokens", true},
               {"include_stop_str_in_output", false},
               {"use_beam_search", false}};
  for (size_t i = 0; i < COUNT_OF(fixed); i++) {
    if (flag_field(body, fixed[i].key, fixed[i].usual) == fixed[i].usual) continue;
    fields_refuse(body, "%s can only be %s", fixed[i].key, fixed[i].usual ? "true" : "false");
  }
}

void read_logprobs(const fields *body, bool is_wanted, const char *count_key, decode_request *out) {
  json_int_t count = count_key ? integer_field(body, count_key, 0, TOP_LOGPROBS_LIMIT, 0) : 0;
  out->logprobs = is_wanted;
  if (is_wanted || count) SET_OPTIONAL(out, DECODE_REQUEST, top_logprobs, TOP_LOGPROBS, count);
}
