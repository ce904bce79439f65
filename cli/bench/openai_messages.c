#include "cli/bench/openai_messages.h"

#include "base/json_input.h"
#include "base/numbers.h"

// For a server that does not report its vocabulary's size. Every model's is larger.
enum { ASSUMED_VOCABULARY = 30000 };

char *completion_body(const decode_request *request) {
  const Sheaf__V1__Tokens *tokens = request->prompt->tokens;
  const Sheaf__V1__Sampling *rules = request->sampling;
  json_t *ids = json_array();
  for (size_t i = 0; i < tokens->n_ids; i++) {
    json_array_append_new(ids, json_integer(tokens->ids[i]));
  }
  json_t *body = json_pack(
      "{ss% so sI sb sb s{sb sb}}", "model", request->model.data, request->model.len, "prompt", ids,
      "max_tokens", (json_int_t)request->max_tokens, "ignore_eos", request->ignore_eos, "stream",
      true, "stream_options", "include_usage", true, "continuous_usage_stats", true);
#define COPY_IF_SET(field, make) \
  if (rules->optional_##field##_case) json_object_set_new(body, #field, make(rules->field))
  COPY_IF_SET(temperature, json_real);
  COPY_IF_SET(top_k, json_integer);
  COPY_IF_SET(top_p, json_real);
  COPY_IF_SET(min_p, json_real);
  COPY_IF_SET(repetition_penalty, json_real);
  COPY_IF_SET(presence_penalty, json_real);
  COPY_IF_SET(frequency_penalty, json_real);
  COPY_IF_SET(seed, json_integer);
#undef COPY_IF_SET
  char *text = json_dumps(body, JSON_COMPACT | JSON_REAL_PRECISION(7));
  json_decref(body);
  return text;
}

static uint32_t count_in(const json_t *object, const char *key, uint32_t otherwise) {
  json_int_t count = json_integer_value(json_object_get(object, key));
  return count > 0 && count <= INT32_MAX ? (uint32_t)count : otherwise;
}

// If the server sends no running count of tokens, each chunk counts as one until the last gives the
// total.
static status read_event(completion_stream *self, call *incoming, const json_t *event) {
  const json_t *error = json_object_get(event, "error"), *usage = json_object_get(event, "usage");
  if (json_is_object(error)) {
    const char *words = json_string_value(json_object_get(error, "message"));
    return failure(STATUS_UNKNOWN, "the server's stream failed: %s", words ? words : "");
  }
  const json_t *choice = json_array_get(json_object_get(event, "choices"), 0);
  self->finished |= json_is_string(json_object_get(choice, "finish_reason"));
  self->cached_tokens = count_in(json_object_get(usage, "prompt_tokens_details"), "cached_tokens",
                                 self->cached_tokens);
  uint32_t total = count_in(usage, "completion_tokens", self->tokens + (choice != NULL));
  total = MIN(total, ((const decode_request *)call_request(incoming))->max_tokens);
  if (total <= self->tokens) return ok();
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.n_tokens = total - self->tokens;
  reply.tokens = NEW_ARRAY(int32_t, reply.n_tokens);
  self->tokens = total;
  call_reply(incoming, &reply.base);
  free(reply.tokens);
  return ok();
}

status read_event_line(completion_stream *self, call *incoming, span line) {
  size_t start = strlen("data:");
  if (line.size < start || memcmp(line.bytes, "data:", start) != 0 || !span_find(line, "{")) {
    return ok();
  }
  json_t *event;
  TRY(with_context(json_parse_input(line.bytes + start, line.size - start, &event), "an event"));
  status result = read_event(self, incoming, event);
  json_decref(event);
  return result;
}

status end_events(const completion_stream *self, call *incoming) {
  if (!self->finished) return failure(STATUS_DATA_LOSS, "the server's stream ended unfinished");
  Sheaf__V1__Usage usage = SHEAF__V1__USAGE__INIT;
  usage.prompt_tokens = ((const decode_request *)call_request(incoming))->prompt->tokens->n_ids;
  usage.cached_tokens = self->cached_tokens;
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.finish_reason = FINISH_REASON(LENGTH);
  reply.usage = &usage;
  call_reply(incoming, &reply.base);
  return ok();
}

status read_model_list(call *incoming, span text) {
  json_t *body;
  TRY(with_context(json_parse_input(text.bytes, text.size, &body), "the list of models"));
  const json_t *entries = json_object_get(body, "data");
  Sheaf__V1__Model *models = NEW_ARRAY(Sheaf__V1__Model, json_array_size(entries));
  list_models_reply reply = SHEAF__V1__LIST_MODELS_RESPONSE__INIT;
  reply.models = NEW_ARRAY(Sheaf__V1__Model *, json_array_size(entries));
  for (size_t i = 0; i < json_array_size(entries); i++) {
    const json_t *entry = json_array_get(entries, i);
    const char *name = json_string_value(json_object_get(entry, "id"));
    if (!name || !*name) continue;
    sheaf__v1__model__init(reply.models[reply.n_models++] = &models[i]);
    models[i].name = byte_string_of(name);
    models[i].context_length = count_in(entry, "max_model_len", INT32_MAX);
    models[i].vocabulary_size = count_in(entry, "vocabulary_size", ASSUMED_VOCABULARY);
  }
  call_reply(incoming, &reply.base);
  free(reply.models);
  free(models);
  json_decref(body);
  return ok();
}
