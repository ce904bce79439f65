// Lets Python drive the text front, under the sessions, over an engine that plays scripts.
//
// Usage: scripted_front TOKENIZER_JSON TEMPLATE
//
// Each line of input is a JSON request, and gets a line of JSON. Messages are packed, in hex.
//   {"method", "request", "scripts", "step"}  ->  {"replies", "below", "error", "seconds"}
// The engine answers its nth call with the nth script, `step` tokens at a time, and ends it with
// the script's last token. `below` has the requests that it got, and `seconds` is the process's CPU
// time.
#include <stdio.h>
#include <time.h>

#include "base/file.h"
#include "base/json.h"
#include "base/numbers.h"
#include "front/text/text_front.h"
#include "session/sessions.h"
#include "tests/support/check.h"
#include "text/files.h"

enum { VOCABULARY = 1 << 20, CONTEXT = 1 << 20 };

static service engine;
static json_t *asked, *answer;

static void add_packed(const char *key, const message *given) {
  byte_string packed = message_pack(given);
  char *hex = allocate(2 * packed.len + 1, 1);
  for (size_t i = 0; i < 2 * packed.len; i++)
    hex[i] = "0123456789abcdef"[packed.data[i / 2] >> (i % 2 ? 0 : 4) & 15];
  json_array_append_new(json_object_get(answer, key), json_string_nocheck(hex));
  free(hex);
  free(packed.data);
}

static message *unpack(const ProtobufCMessageDescriptor *type, const json_t *hex) {
  byte_string packed = {json_string_length(hex) / 2, allocate(json_string_length(hex), 1)};
  for (size_t i = 0; i < packed.len; i++) {
    const char *digits = json_string_value(hex) + 2 * i;
    packed.data[i] = strtoul((char[]){digits[0], digits[1], '\0'}, NULL, 16);
  }
  message *parsed = NULL;
  assert_ok(message_parse(type, packed, &parsed));
  free(packed.data);
  return parsed;
}

typedef struct {
  call *incoming;
  token_array script;
  size_t sent, step;
} playback;

static void play(void *context) {
  playback *self = context;
  size_t end =
      MIN(self->script.count, ((const decode_request *)call_request(self->incoming))->max_tokens);
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.tokens = self->script.items + self->sent;
  reply.n_tokens = MIN(self->step, end - self->sent);
  self->sent += reply.n_tokens;
  reply.finish_reason = self->sent < end           ? FINISH_REASON(UNSPECIFIED)
                        : end < self->script.count ? FINISH_REASON(LENGTH)
                                                   : FINISH_REASON(EOS);
  call_reply(self->incoming, &reply.base);
  if (self->sent < end && !call_cancelled(self->incoming)) {
    loop_post(engine.loop, play, self);
    return;
  }
  call_finish(self->incoming, ok());
  free(self->script.items);
  free(self);
}

static status start(service *base, call *incoming) {
  const json_t *script = json_array_get(json_object_get(asked, "scripts"),
                                        json_array_size(json_object_get(answer, "below")));
  add_packed("below", call_request(incoming));
  if (!script) return failure(STATUS_INTERNAL, "there is no script left");
  playback *self = NEW(playback);
  *self = (playback){incoming, .step = json_integer_value(json_object_get(asked, "step"))};
  for (size_t i = 0; i < json_array_size(script); i++) {
    ARRAY_PUSH(&self->script, (int32_t)json_integer_value(json_array_get(script, i)));
  }
  loop_post(base->loop, play, self);
  return ok();
}

static void on_reply(void *context, message *reply) {
  (void)context;
  add_packed("replies", reply);
}

static void serve(service *front) {
  const method *const *called = inference_methods;
  while (strcmp(strrchr((*called)->path, '/') + 1,
                json_string_value(json_object_get(asked, "method"))) != 0)
    called++;
  message *request = unpack((*called)->request_type, json_object_get(asked, "request"));
  answer = json_pack("{s[] s[]}", "replies", "below");
  clock_t start_time = clock();
  status result = call_and_wait(front, &(call_options){*called, request, .on_reply = on_reply});
  json_object_set_new(answer, "seconds",
                      json_real((double)(clock() - start_time) / CLOCKS_PER_SEC));
  if (result.code != STATUS_OK) json_object_set_new(answer, "error", json_string(result.message));
  json_dumpf(answer, stdout, JSON_COMPACT);
  putchar('\n');
  fflush(stdout);
  json_decref(answer);
  message_free(request);
}

static language *load(const char *tokenizer_path, const char *template_path) {
  static const char special_tokens[] = "{\"bos_token\": \"\", \"eos_token\": \"<eos>\"}";
  mapped_file vocabulary = {0}, template = {0};
  assert_ok(file_map(tokenizer_path, &vocabulary));
  assert_ok(file_map(template_path, &template));
  named_file files[] = {{TOKENIZER_FILE, (const char *)vocabulary.bytes, vocabulary.size_bytes},
                        {SPECIAL_TOKENS_FILE, special_tokens, strlen(special_tokens)},
                        {CHAT_TEMPLATE_FILE, (const char *)template.bytes, template.size_bytes}};
  language *lang = NULL;
  assert_ok(language_load(&(named_files){files, COUNT_OF(files), COUNT_OF(files)}, &lang));
  file_unmap(&vocabulary);
  file_unmap(&template);
  return lang;
}

int main(int count, char **arguments) {
  if (count != 3) return 2;
  language *lang = load(arguments[1], arguments[2]);
  static const served_model served = {
      "scripted", "", VOCABULARY, CONTEXT, {.top_p = 1, .repetition_penalty = 1}, 0, {0}};
  engine = (service){.loop = loop_create(), .start = start};
  service *text = text_front_create(lang, &served.images, &engine);
  service *front = sessions_create(&served, DEFAULT_SESSION_LIMITS, text);
  char *line = NULL;
  size_t capacity;
  for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
    assert_ok(json_parse_object(line, size, &asked));
    serve(front);
    json_decref(asked);
  }
  free(line);
  sessions_destroy(front);
  text_front_destroy(text);
  loop_destroy(engine.loop);
  language_destroy(lang);
  return 0;
}
