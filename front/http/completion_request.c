#include "front/http/completion_request.h"

#include <limits.h>

#include "base/numbers.h"
#include "front/http/read_chat.h"

enum { CHOICE_LIMIT = 256, TOP_LOGPROBS_LIMIT = 20, USUAL_COMPLETION_TOKENS = 16 };

// Sets a field that is alone in its `oneof`.
#define SET(message, PREFIX, field, FIELD, value)                                          \
  ((message)->optional_##field##_case = SHEAF__V1__##PREFIX##__OPTIONAL_##FIELD##_##FIELD, \
   (message)->field = (value))

#define READ_REAL(field, FIELD)   \
  if (number_field(body, #field)) \
  SET(rules, SAMPLING, field, FIELD, (float)json_number_value(number_field(body, #field)))

static void read_biases(const fields *body, Sheaf__V1__Sampling *rules) {
  fields biases = object_field(body, "logit_bias");
  rules->logit_bias =
      NEW_ARRAY(Sheaf__V1__Sampling__LogitBiasEntry *, json_object_size(biases.object));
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
    rules->logit_bias[rules->n_logit_bias++] = entry;
  }
}

static Sheaf__V1__Sampling *read_sampling(const fields *body) {
  Sheaf__V1__Sampling *rules = NEW_MESSAGE(sampling);
  READ_REAL(temperature, TEMPERATURE);
  READ_REAL(top_p, TOP_P);
  READ_REAL(min_p, MIN_P);
  READ_REAL(repetition_penalty, REPETITION_PENALTY);
  READ_REAL(presence_penalty, PRESENCE_PENALTY);
  READ_REAL(frequency_penalty, FREQUENCY_PENALTY);
  json_int_t top_k = integer_field(body, "top_k", -1, INT32_MAX, 0);
  if (any_field(body, "top_k")) SET(rules, SAMPLING, top_k, TOP_K, MAX(top_k, 0));
  json_int_t seed = integer_field(body, "seed", LLONG_MIN, LLONG_MAX, 0);
  if (any_field(body, "seed")) SET(rules, SAMPLING, seed, SEED, (uint64_t)seed);
  read_biases(body, rules);
  return rules;
}

static void read_stops(const fields *body, decode_request *request) {
  const json_t *given = any_field(body, "stop");
  size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
  request->stop = NEW_ARRAY(byte_string, count);
  for (size_t i = 0; i < count; i++) {
    const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
    if (!json_is_string(stop)) fields_refuse(body, "stop must be a string or a list of them");
    request->stop[request->n_stop++] = copy_string(stop);
  }
}

static void read_logprobs(const fields *body, bool is_chat, decode_request *request) {
  const char *count_key = is_chat ? "top_logprobs" : "logprobs";
  request->logprobs =
      is_chat ? flag_field(body, "logprobs", false) : any_field(body, "logprobs") != NULL;
  json_int_t count = integer_field(body, count_key, 0, TOP_LOGPROBS_LIMIT, 0);
  if (request->logprobs || count) SET(request, DECODE_REQUEST, top_logprobs, TOP_LOGPROBS, count);
}

// More than the most stop strings and biases. Each choice gets a copy.
enum { SETTINGS_LIMIT_BYTES = 512 << 10 };

static decode_request *read_request(const fields *body, bool is_chat) {
  decode_request *request = NEW_MESSAGE(decode_request);
  request->model = copy_string(string_field(body, "model"));
  request->sampling = read_sampling(body);
  request->ignore_eos = flag_field(body, "ignore_eos", false);
  json_int_t most = integer_field(body, "max_tokens", 0, UINT32_MAX,
                                  is_chat ? UINT32_MAX : USUAL_COMPLETION_TOKENS);
  SET(request, DECODE_REQUEST, max_tokens, MAX_TOKENS,
      integer_field(body, "max_completion_tokens", 0, UINT32_MAX, most));
  read_stops(body, request);
  read_logprobs(body, is_chat, request);
  if (protobuf_c_message_get_packed_size(&request->base) > SETTINGS_LIMIT_BYTES) {
    fields_refuse(body, "model, stop and logit_bias are longer than %d KiB",
                  SETTINGS_LIMIT_BYTES >> 10);
  }
  return request;
}

static Sheaf__V1__Prompt *add_prompt(completion_request *self, Sheaf__V1__Prompt__KindCase kind) {
  Sheaf__V1__Prompt *prompt = NEW_MESSAGE(prompt);
  prompt->kind_case = kind;
  ARRAY_PUSH(&self->prompts, prompt);
  return prompt;
}

static void read_prompt(const fields *body, const json_t *given, completion_request *self) {
  if (json_is_string(given)) {
    add_prompt(self, SHEAF__V1__PROMPT__KIND_TEXT)->text = copy_string(given);
    return;
  }
  if (!json_is_array(given))
    fields_refuse(body, "prompt must be text, token ids, or a list of either");
  Sheaf__V1__Tokens *tokens = NEW_MESSAGE(tokens);
  tokens->ids = copy_ids(body, given, &tokens->n_ids);
  add_prompt(self, SHEAF__V1__PROMPT__KIND_TOKENS)->tokens = tokens;
}

static void read_completion(const fields *body, completion_request *self) {
  const json_t *given = any_field(body, "prompt"), *first = json_array_get(given, 0);
  bool is_batch = json_is_string(first) || json_is_array(first);
  for (size_t i = 0; i < (is_batch ? json_array_size(given) : 1) && i <= CHOICE_LIMIT; i++) {
    read_prompt(body, is_batch ? json_array_get(given, i) : given, self);
  }
  self->echo = flag_field(body, "echo", false);
  if (integer_field(body, "best_of", 1, INT_MAX, 1) > self->choices_each) {
    fields_refuse(body, "a best_of above n is not supported");
  }
  if (json_string_length(string_field(body, "suffix")))
    fields_refuse(body, "suffix is not supported");
}

// None of these could change the result.
static void pass_over(const fields *body) {
  static const char *const keys[] = {"user",
                                     "safety_identifier",
                                     "metadata",
                                     "store",
                                     "service_tier",
                                     "prompt_cache_key",
                                     "prompt_cache_retention"};
  for (size_t i = 0; i < COUNT_OF(keys); i++) any_field(body, keys[i]);
  const json_t *modalities = list_field(body, "modalities");
  for (size_t i = 0; i < json_array_size(modalities); i++) {
    if (!is_word(json_array_get(modalities, i), "text"))
      fields_refuse(body, "the only modality is text");
  }
}

void read_completion_request(const fields *body, bool is_chat, completion_request *out) {
  fields streaming = object_field(body, "stream_options");
  *out = (completion_request){
      .is_chat = is_chat,
      .request = read_request(body, is_chat),
      .choices_each = (int)integer_field(body, "n", 1, CHOICE_LIMIT, 1),
      .stream = flag_field(body, "stream", false),
      .final_usage = flag_field(&streaming, "include_usage", false),
      .running_usage = flag_field(&streaming, "continuous_usage_stats", false),
  };
  if (is_chat) {
    add_prompt(out, SHEAF__V1__PROMPT__KIND_CHAT)->chat = read_chat(body);
  } else {
    read_completion(body, out);
  }
  if (out->prompts.count * out->choices_each > CHOICE_LIMIT) {
    fields_refuse(body, "a request may ask for at most %d choices in all", CHOICE_LIMIT);
  }
  pass_over(body);
}

void completion_request_deinit(completion_request *self) {
  message_free(&self->request->base);
  for (size_t i = 0; i < self->prompts.count; i++) message_free(&self->prompts.items[i]->base);
  free(self->prompts.items);
}
