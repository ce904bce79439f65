#include "cli/calls.h"

#include <inttypes.h>

static void keep_reply(void *context, message *reply) {
  message **kept = context;
  if (!*kept) *kept = message_copy(reply);
}

status call_unary(service *callee, const method *which, const message *request, message **reply) {
  *reply = NULL;
  call_options options = {
      .method = which, .request = request, .on_reply = keep_reply, .context = reply};
  status result = call_and_wait(callee, &options);
  if (result.code != STATUS_OK) {
    message_free(*reply);
    return result;
  }
  return *reply ? ok() : failure(STATUS_INTERNAL, "%s gave no reply", which->path);
}

status release_session(service *callee, byte_string session_id) {
  release_request request = SHEAF__V1__RELEASE_REQUEST__INIT;
  request.session_id = session_id;
  message *reply;
  TRY(call_unary(callee, &inference_release, &request.base, &reply));
  message_free(reply);
  return ok();
}

Sheaf__V1__Sampling sampling_message(const settings *asked) {
  Sheaf__V1__Sampling rules = SHEAF__V1__SAMPLING__INIT;
#define COPY_IF_GIVEN(field, FIELD)       \
  if (settings_has(asked, &asked->field)) \
    SET_OPTIONAL(&rules, SAMPLING, field, FIELD, asked->field);
  COPY_IF_GIVEN(temperature, TEMPERATURE)
  COPY_IF_GIVEN(top_k, TOP_K)
  COPY_IF_GIVEN(top_p, TOP_P)
  COPY_IF_GIVEN(min_p, MIN_P)
  COPY_IF_GIVEN(repetition_penalty, REPETITION_PENALTY)
  COPY_IF_GIVEN(presence_penalty, PRESENCE_PENALTY)
  COPY_IF_GIVEN(frequency_penalty, FREQUENCY_PENALTY)
  COPY_IF_GIVEN(seed, SEED)
#undef COPY_IF_GIVEN
  return rules;
}

static byte_string chosen_model(const settings *asked) {
  return byte_string_of(asked->remote_model ? asked->remote_model : "");
}

prefill_request prefill_message(const settings *asked, Sheaf__V1__Prompt *prompt) {
  prefill_request request = SHEAF__V1__PREFILL_REQUEST__INIT;
  request.model = chosen_model(asked);
  request.prompt = prompt;
  return request;
}

decode_request decode_message(const settings *asked, Sheaf__V1__Prompt *prompt,
                              Sheaf__V1__Sampling *rules) {
  decode_request request = SHEAF__V1__DECODE_REQUEST__INIT;
  request.model = chosen_model(asked);
  request.prompt = prompt;
  request.sampling = rules;
  request.ignore_eos = asked->ignore_eos;
  if (asked->max_tokens) {
    SET_OPTIONAL(&request, DECODE_REQUEST, max_tokens, MAX_TOKENS, asked->max_tokens);
  }
  return request;
}

json_t *seed_json(uint64_t seed) {
  return json_sprintf("%" PRIu64, seed);
}

void print_json(json_t *object) {
  json_dumpf(object, stdout, JSON_REAL_PRECISION(9));  // enough to tell any two floats apart
  putchar('\n');
  json_decref(object);
}
