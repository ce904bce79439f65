// Linked into a copy of `sheaf`, this makes its model say what the JSON file SCRIPT says:
//
//     {"marker": ID, "replies": [REPLY, ...]}
//
// A prompt that holds the marker N times gets reply N, or else the last. A reply is a list of
// steps: a list of token ids, which go out together; a number, of seconds to wait; or a string, to
// fail with. Token t has the log-probability -t. The engine still computes each prompt, so the
// prefix cache is the real one.
#include <jansson.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "front/text/text_front.h"

typedef struct {
  call *incoming;
  json_t *steps;
  size_t next;
  uint32_t tokens_left;
  Sheaf__V1__Usage usage;
  loop_timer *timer;
} playback;

static service *engine;

static void finish(playback *self, status result) {
  call_finish(self->incoming, result);
  loop_timer_destroy(self->timer);
  json_decref(self->steps);
  free(self);
}

static bool say(playback *self, const json_t *ids) {
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.n_tokens = MIN(json_array_size(ids), self->tokens_left);
  reply.tokens = NEW_ARRAY(int32_t, reply.n_tokens);
  for (size_t i = 0; i < reply.n_tokens; i++) {
    reply.tokens[i] = (int32_t)json_integer_value(json_array_get(ids, i));
  }
  reply.n_logprobs =
      ((const decode_request *)call_request(self->incoming))->logprobs ? reply.n_tokens : 0;
  reply.logprobs = NEW_ARRAY(float, reply.n_tokens);
  for (size_t i = 0; i < reply.n_logprobs; i++) reply.logprobs[i] = (float)-reply.tokens[i];
  self->tokens_left -= reply.n_tokens;
  reply.usage = &self->usage;
  if (self->next == json_array_size(self->steps) && reply.n_tokens == json_array_size(ids)) {
    reply.finish_reason = FINISH_REASON(EOS);
  } else if (!self->tokens_left) {
    reply.finish_reason = FINISH_REASON(LENGTH);
  }
  call_reply(self->incoming, &reply.base);
  free(reply.tokens);
  free(reply.logprobs);
  return reply.finish_reason;
}

static void take_step(void *context) {
  playback *self = context;
  const json_t *step = json_array_get(self->steps, self->next++);
  if (json_is_string(step)) {
    finish(self, failure(STATUS_UNAVAILABLE, "%s", json_string_value(step)));
  } else if (call_cancelled(self->incoming) || (json_is_array(step) && say(self, step))) {
    finish(self, ok());
  } else {
    loop_timer_start(self->timer, json_number_value(step));
  }
}

static void on_first_token(void *context, message *received) {
  const decode_reply *reply = (decode_reply *)received;
  if (reply->usage) ((playback *)context)->usage = *reply->usage;
}

static void on_computed(void *self, const status *result) {
  result->code == STATUS_OK ? take_step(self) : finish(self, *result);
}

static json_t *choose_reply(const Sheaf__V1__Tokens *prompt) {
  json_t *script = json_load_file(getenv("SCRIPT"), 0, NULL);
  const json_t *replies = json_object_get(script, "replies");
  json_int_t marker = json_integer_value(json_object_get(script, "marker"));
  size_t count = 0;
  for (size_t i = 0; i < prompt->n_ids; i++) count += prompt->ids[i] == marker;
  json_t *steps = json_incref(json_array_get(replies, MIN(count, json_array_size(replies) - 1)));
  json_decref(script);
  return steps;
}

static status start(service *base, call *incoming) {
  if (call_method(incoming) != &inference_decode) return call_forward(incoming, engine);
  decode_request request = *(const decode_request *)call_request(incoming);
  playback *self = NEW(playback);
  *self =
      (playback){incoming, choose_reply(request.prompt->tokens), .tokens_left = request.max_tokens};
  self->timer = loop_timer_create(base->loop, take_step, self);
  request.max_tokens = 1;
  call_options options = {&inference_decode,          &request.base,         incoming,
                          .on_reply = on_first_token, .on_end = on_computed, .context = self};
  status result = call_start(engine, &options, NULL);
  if (result.code != STATUS_OK) finish(self, result);
  return ok();
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
service *__real_text_front_create(const language *lang, const image_processor *images,
                                  service *below);
service *__wrap_text_front_create(const language *lang, const image_processor *images,
                                  service *below);

service *__wrap_text_front_create(const language *lang, const image_processor *images,
                                  service *below) {
  static service scripted;
  engine = below;
  scripted = (service){.loop = below->loop, .start = start};
  return __real_text_front_create(lang, images, &scripted);
}
// NOLINTEND(bugprone-reserved-identifier)
