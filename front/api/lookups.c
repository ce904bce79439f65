// /v1/models, /tokenize, /detokenize and /v1/messages/count_tokens: one call with one reply.
#include "front/api/apis.h"
#include "front/api/json_writer.h"
#include "front/api/requests.h"

typedef struct {
  const lookup_api *api;
  message *request, *reply;
  exchange *client;
  call *running;
  status result;
  byte_array body;
} lookup;

struct lookup_api {
  const method *method;
  void *(*read)(const fields *body);
  status (*write)(const lookup *self, byte_array *out);  // off the loop
};

static void write_answer(void *context) {
  lookup *self = context;
  if (self->result.code == STATUS_OK) self->result = self->api->write(self, &self->body);
  message_free(self->request);
  message_free(self->reply);
}

static void send_answer(void *context) {
  lookup *self = context;
  if (self->result.code == STATUS_OK) {
    exchange_answer(self->client, &self->body);
  } else {
    exchange_fail(self->client, self->result);
  }
  free(self);
}

static void on_reply(void *context, message *reply) {
  ((lookup *)context)->reply = message_take(reply);
}

static void on_end(void *context, const status *result) {
  lookup *self = context;
  exchange_forget(self->client, self->running);
  self->result = *result;
  exchange_offload(self->client, exchange_body_bytes(self->client), write_answer, send_answer,
                   self);
}

void lookup_start_route(void *task, exchange *client, const status *fault) {
  lookup *self = task;
  self->client = client;
  exchange_set_model(client, message_string(self->request, "model"));
  status result = *fault;
  if (result.code == STATUS_OK)
    result = exchange_discount_images(client, images_of_request(self->request).size_bytes);
  if (result.code == STATUS_OK) {
    call_options options = {self->api->method, self->request,   .on_reply = on_reply,
                            .on_end = on_end,  .context = self, .takes_request = true};
    self->request = NULL;
    result = exchange_call(client, options, &self->running);
  }
  if (result.code != STATUS_OK) on_end(self, &result);
}

void *lookup_read(const void *api, span body, status *fault) {
  lookup *self = NEW(lookup);
  self->api = api;
  fields top = fields_of_body(body, fault);
  self->request = self->api->read(&top);
  fields_finish(&top);
  return self;
}

// ---- Models

static void *read_models(const fields *body) {
  (void)body;
  return NEW_MESSAGE(list_models_request);
}

static void write_model(byte_array *out, const Sheaf__V1__Model *model) {
  put_json(out,
           ",{'id':%b,'object':'model','created':0,'owned_by':'sheaf','max_model_len':%u,"
           "'vocabulary_size':%u,'fingerprint':%b}",
           model->name, model->context_length, model->vocabulary_size, model->fingerprint);
}

static status write_models(const lookup *self, byte_array *out) {
  const list_models_reply *reply = (list_models_reply *)self->reply;
  const char *wanted = exchange_path_rest(self->client);
  if (!*wanted) put_json(out, "{'object':'list','data':[");
  for (size_t i = 0; i < reply->n_models; i++) {
    const Sheaf__V1__Model *model = reply->models[i];
    if (!*wanted || byte_string_equals(model->name, wanted)) write_model(out, model);
  }
  if (!*wanted) put_json(out, "]}");
  return out->count ? ok() : failure(STATUS_NOT_FOUND, "unknown model");
}

// ---- Tokens

static tokenize_request *new_tokenize_request(const fields *body) {
  tokenize_request *request = NEW_MESSAGE(tokenize_request);
  request->model = copy_string(string_field(body, "model"));
  return request;
}

static void *read_tokenize(const fields *body) {
  tokenize_request *request = new_tokenize_request(body);
  if (any_field(body, "messages")) {
    request->chat = read_chat_conversation(body);
  } else {
    if (!any_field(body, "prompt")) fields_refuse(body, "there is neither a prompt nor messages");
    request->text = copy_string(string_field(body, "prompt"));
    request->continuation = !flag_field(body, "add_special_tokens", true);
  }
  return request;
}

static status write_tokens(const lookup *self, byte_array *out) {
  const tokenize_reply *reply = (tokenize_reply *)self->reply;
  put_json(out, "{'count':%z,'tokens':", reply->n_ids);
  write_ids(out, reply->ids, reply->n_ids);
  put_json(out, "}");
  return ok();
}

static void *read_count_tokens(const fields *body) {
  tokenize_request *request = new_tokenize_request(body);
  request->chat = read_messages_conversation(body);
  fields_pass_over_rest(body);
  return request;
}

static status write_token_count(const lookup *self, byte_array *out) {
  put_json(out, "{'input_tokens':%z}", ((tokenize_reply *)self->reply)->n_ids);
  return ok();
}

static void *read_detokenize(const fields *body) {
  detokenize_request *request = NEW_MESSAGE(detokenize_request);
  request->model = copy_string(string_field(body, "model"));
  if (!any_field(body, "tokens")) fields_refuse(body, "there are no tokens");
  request->ids = copy_ids(body, list_field(body, "tokens"), &request->n_ids);
  return request;
}

static status write_text(const lookup *self, byte_array *out) {
  put_json(out, "{'prompt':%b}", ((detokenize_reply *)self->reply)->text);
  return ok();
}

const lookup_api models_api = {&inference_list_models, read_models, write_models};
const lookup_api tokenize_api = {&inference_tokenize, read_tokenize, write_tokens};
const lookup_api count_tokens_api = {&inference_tokenize, read_count_tokens, write_token_count};
const lookup_api detokenize_api = {&inference_detokenize, read_detokenize, write_text};
