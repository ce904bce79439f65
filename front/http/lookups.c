// /v1/models, /tokenize and /detokenize: one call with one reply.
#include <inttypes.h>
#include <stdio.h>

#include "base/memory.h"
#include "front/http/endpoints.h"
#include "front/http/read_chat.h"

typedef struct lookup lookup;
typedef void reply_writer(const lookup *self, byte_array *body);

struct lookup {
  const method *method;
  message *request;
  reply_writer *write;
  exchange *client;
  call *running;
  message *reply;
  const char *wanted;  // the model that the path names, or an empty string
};

static lookup *lookup_create(const method *called, void *request, reply_writer *write) {
  lookup *self = NEW(lookup);
  *self = (lookup){called, request, .write = write};
  return self;
}

static void lookup_free(lookup *self) {
  message_free(self->request);
  message_free(self->reply);
  free(self);
}

static void write_answer(void *context, byte_array *body) {
  lookup *self = context;
  self->write(self, body);
  lookup_free(self);
}

static const Sheaf__V1__Model *find_wanted(const lookup *self) {
  const list_models_reply *reply = (list_models_reply *)self->reply;
  for (size_t i = 0; i < reply->n_models; i++) {
    if (byte_string_equals(reply->models[i]->name, self->wanted)) return reply->models[i];
  }
  return NULL;
}

static void on_reply(void *context, message *reply) {
  ((lookup *)context)->reply = message_take(reply);
}

static void on_end(void *context, const status *ended) {
  lookup *self = context;
  exchange_forget(self->client, self->running);
  status result = *ended;
  if (result.code == STATUS_OK && *self->wanted && !find_wanted(self)) {
    result = failure(STATUS_NOT_FOUND, "unknown model");
  }
  if (result.code == STATUS_OK) {
    exchange_answer(self->client, write_answer, self);
  } else {
    exchange_fail(self->client, result);
    lookup_free(self);
  }
}

static void start(void *task, exchange *client, const status *fault) {
  lookup *self = task;
  self->client = client;
  self->wanted = exchange_path_rest(client);
  call_options options = {self->method, self->request, .on_reply = on_reply, .on_end = on_end,
                          .context = self};
  status result =
      fault->code == STATUS_OK ? exchange_call(client, options, &self->running) : *fault;
  if (result.code != STATUS_OK) on_end(self, &result);
}

static json_t *model_json(const Sheaf__V1__Model *model) {
  return json_pack(
      "{so ss si ss sI sI so}", "id", json_of_text(model->name), "object", "model", "created", 0,
      "owned_by", "sheaf", "max_model_len", (json_int_t)model->context_length, "vocabulary_size",
      (json_int_t)model->vocabulary_size, "fingerprint", json_of_text(model->fingerprint));
}

static json_t *model_list_json(const list_models_reply *reply) {
  json_t *models = json_array();
  for (size_t i = 0; i < reply->n_models; i++)
    json_array_append_new(models, model_json(reply->models[i]));
  return json_pack("{ss so}", "object", "list", "data", models);
}

static void write_models(const lookup *self, byte_array *body) {
  append_json(body, *self->wanted ? model_json(find_wanted(self))
                                  : model_list_json((list_models_reply *)self->reply));
}

static void *read_models(fields *body) {
  (void)body;
  return lookup_create(&inference_list_models, NEW_MESSAGE(list_models_request), write_models);
}

static void append_number(byte_array *body, uint32_t number) {
  char digits[sizeof "4294967295"];
  append_span(body, (span){digits, sprintf(digits, "%" PRIu32, number)});
}

// Spelled out, since a JSON value for each id is slow on a long text.
static void write_tokens(const lookup *self, byte_array *body) {
  const tokenize_reply *reply = (tokenize_reply *)self->reply;
  append_span(body, SPAN("{\"count\":"));
  append_number(body, reply->n_ids);
  append_span(body, SPAN(",\"tokens\":["));
  for (size_t i = 0; i < reply->n_ids; i++) {
    if (i) ARRAY_PUSH(body, ',');
    append_number(body, reply->ids[i]);
  }
  append_span(body, SPAN("]}"));
}

static void *read_tokenize(fields *body) {
  tokenize_request *request = NEW_MESSAGE(tokenize_request);
  request->model = copy_string(string_field(body, "model"));
  if (any_field(body, "messages")) {
    request->chat = read_chat(body);
  } else {
    if (!any_field(body, "prompt")) fields_refuse(body, "there is neither a prompt nor messages");
    request->text = copy_string(string_field(body, "prompt"));
    request->continuation = !flag_field(body, "add_special_tokens", true);
  }
  return lookup_create(&inference_tokenize, request, write_tokens);
}

static void write_text(const lookup *self, byte_array *body) {
  const detokenize_reply *reply = (detokenize_reply *)self->reply;
  append_json(body, json_pack("{so}", "prompt", json_of_text(reply->text)));
}

static void *read_detokenize(fields *body) {
  detokenize_request *request = NEW_MESSAGE(detokenize_request);
  request->model = copy_string(string_field(body, "model"));
  if (!any_field(body, "tokens")) fields_refuse(body, "there are no tokens");
  request->ids = copy_ids(body, list_field(body, "tokens"), &request->n_ids);
  return lookup_create(&inference_detokenize, request, write_text);
}

const endpoint models_endpoint = {read_models, start};
const endpoint tokenize_endpoint = {read_tokenize, start};
const endpoint detokenize_endpoint = {read_detokenize, start};
