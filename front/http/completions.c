// /v1/chat/completions and /v1/completions: a Decode for each choice.
//
// A prompt's other choices start once its first has a token. They then find the prompt in the
// cache, and a prompt that is refused is refused once.
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "base/random.h"
#include "front/http/choices.h"
#include "front/http/echo.h"
#include "front/http/endpoints.h"

// A few hundred bytes each, while the response is written.
enum { ECHOED_SCORE_LIMIT = 2 << 20 };

typedef struct completion completion;

typedef struct {
  completion *owner;
  choice_progress progress;
  call *running;
  bool has_replied;
  decode_reply *unsent;  // the echo, and without a stream, every reply
} choice;

struct completion {
  completion_request asked;
  exchange *client;
  char id[48];
  json_int_t created;
  json_t *model;
  call *naming;  // a ListModels, for a request that names no model
  choice *choices;
  size_t choice_count, echoed_scores;
  int waits;
  status result;
  json_int_t prompt_tokens, cached_tokens, completion_tokens;
};

static void completion_free(completion *self) {
  for (size_t i = 0; i < self->choice_count; i++) message_free((message *)self->choices[i].unsent);
  free(self->choices);
  json_decref(self->model);
  completion_request_deinit(&self->asked);
  free(self);
}

// ---- The response

// Takes `choices`.
static json_t *envelope(const completion *self, json_t *choices, bool with_usage) {
  const char *chat_kind = self->asked.stream ? "chat.completion.chunk" : "chat.completion";
  json_t *usage = with_usage
                      ? json_pack("{sI sI sI s{sI}}", "prompt_tokens", self->prompt_tokens,
                                  "completion_tokens", self->completion_tokens, "total_tokens",
                                  self->prompt_tokens + self->completion_tokens,
                                  "prompt_tokens_details", "cached_tokens", self->cached_tokens)
                      : NULL;
  return json_pack("{ss ss sI sO so so*}", "id", self->id, "object",
                   self->asked.is_chat ? chat_kind : "text_completion", "created", self->created,
                   "model", self->model, "choices", choices, "usage", usage);
}

static void write_whole(void *context, byte_array *body) {
  completion *self = context;
  json_t *choices = json_array();
  for (choice *each = self->choices; each < self->choices + self->choice_count; each++) {
    json_array_append_new(choices, choice_json(&self->asked, &each->progress, each->unsent));
  }
  append_json(body, envelope(self, choices, true));
  completion_free(self);
}

static void send_chunk(choice *from, const decode_reply *reply) {
  completion *self = from->owner;
  bool is_empty = !reply->text.len && !reply->reasoning.len && !reply->n_tool_calls &&
                  !reply->n_logprobs && !reply->finish_reason;
  // A completion's chunks all go, since a model without a tokenizer has no text to show.
  if (is_empty && self->asked.is_chat && from->progress.chunks) return;
  json_t *choices = json_pack("[o]", choice_json(&self->asked, &from->progress, reply));
  exchange_send(self->client, envelope(self, choices, self->asked.running_usage));
}

static void end_wait(completion *self, const status *result) {
  if (self->result.code == STATUS_OK && result->code != STATUS_OK) {
    self->result = *result;
    exchange_cancel(self->client, *result);
  }
  if (--self->waits > 0) return;
  if (self->result.code != STATUS_OK) {
    exchange_fail(self->client, self->result);
  } else if (self->asked.stream) {
    if (self->asked.final_usage) exchange_send(self->client, envelope(self, json_array(), true));
    exchange_end_stream(self->client);
  } else {
    exchange_answer(self->client, write_whole, self);
    return;
  }
  completion_free(self);
}

// ---- The choices

static void start_choice(choice *self);

static bool is_first_of_prompt(const choice *self) {
  return self->progress.index % self->owner->asked.choices_each == 0;
}

static void start_siblings(choice *first) {
  for (choice *each = first + 1; each < first + first->owner->asked.choices_each; each++) {
    if (first->unsent) each->unsent = (decode_reply *)message_copy(&first->unsent->base);
    first->owner->waits++;
    start_choice(each);
  }
}

static void on_reply(void *context, message *received) {
  choice *self = context;
  completion *owner = self->owner;
  decode_reply *reply = (decode_reply *)received;
  owner->completion_tokens += (json_int_t)reply->n_tokens;
  if (is_first_of_prompt(self) && reply->usage) owner->cached_tokens += reply->usage->cached_tokens;
  if (is_first_of_prompt(self) && !self->has_replied) {
    owner->prompt_tokens += (json_int_t)(reply->length - reply->n_tokens);
    start_siblings(self);
  }
  self->has_replied = true;
  if (self->unsent) inference_decode.merge(&self->unsent->base, received);
  if (owner->asked.stream) {
    send_chunk(self, self->unsent ? self->unsent : reply);
    message_free((message *)self->unsent);
    self->unsent = NULL;
  } else if (!self->unsent) {
    self->unsent = (decode_reply *)message_take(received);
  }
}

static void on_end(void *context, const status *result) {
  choice *self = context;
  exchange_forget(self->owner->client, self->running);
  end_wait(self->owner, result);
}

static Sheaf__V1__Prompt *prompt_of(const choice *self) {
  const completion_request *asked = &self->owner->asked;
  return asked->prompts.items[self->progress.index / asked->choices_each];
}

static void start_choice(choice *self) {
  completion *owner = self->owner;
  decode_request request = *owner->asked.request;
  Sheaf__V1__Sampling rules = *request.sampling;
  rules.seed += self->progress.index % owner->asked.choices_each;
  request.sampling = &rules;
  request.prompt = prompt_of(self);
  call_options options = {&inference_decode, &request.base, .on_reply = on_reply, .on_end = on_end,
                          .context = self};
  status result = exchange_call(owner->client, options, &self->running);
  if (result.code != STATUS_OK) end_wait(owner, &result);
}

static void on_echo(void *context, decode_reply *echoed, const status *result) {
  choice *self = context;
  completion *owner = self->owner;
  self->unsent = echoed;
  if (!echoed) {
    end_wait(owner, result);
    return;
  }
  owner->echoed_scores += echoed->n_token_texts * owner->asked.choices_each;
  if (owner->echoed_scores > ECHOED_SCORE_LIMIT) {
    exchange_cancel(owner->client,
                    failure(STATUS_INVALID_ARGUMENT,
                            "a request may echo at most %d log-probabilities", ECHOED_SCORE_LIMIT));
  }
  start_choice(self);
}

static void start_prompts(completion *self) {
  self->choice_count = self->asked.prompts.count * self->asked.choices_each;
  self->choices = NEW_ARRAY(choice, self->choice_count);
  for (size_t i = 0; i < self->choice_count; i++)
    self->choices[i] = (choice){self, .progress.index = i};
  for (size_t i = 0; i < self->choice_count; i += self->asked.choices_each) {
    choice *first = &self->choices[i];
    self->waits++;
    if (self->asked.echo) {
      echo_start(self->client, self->asked.request, prompt_of(first), on_echo, first);
    } else {
      start_choice(first);
    }
  }
}

// ---- The request

static void on_models(void *context, message *received) {
  completion *self = context;
  const list_models_reply *reply = (list_models_reply *)received;
  if (!reply->n_models) return;
  json_decref(self->model);
  self->model = json_of_text(reply->models[0]->name);
}

static void on_named(void *context, const status *result) {
  completion *self = context;
  exchange_forget(self->client, self->naming);
  if (result->code == STATUS_OK) start_prompts(self);
  end_wait(self, result);
}

static void start(void *task, exchange *client, const status *fault) {
  completion *self = task;
  self->client = client;
  self->waits = 1;
  if (fault->code != STATUS_OK || self->asked.request->model.len) {
    on_named(self, fault);
    return;
  }
  list_models_request request = SHEAF__V1__LIST_MODELS_REQUEST__INIT;
  call_options options = {&inference_list_models, &request.base, .on_reply = on_models,
                          .on_end = on_named, .context = self};
  status result = exchange_call(client, options, &self->naming);
  if (result.code != STATUS_OK) end_wait(self, &result);
}

static completion *read_completion(const fields *body, bool is_chat) {
  completion *self = NEW(completion);
  read_completion_request(body, is_chat, &self->asked);
  snprintf(self->id, sizeof self->id, "%s-%016" PRIx64 "%016" PRIx64, is_chat ? "chatcmpl" : "cmpl",
           secret_bits(), secret_bits());
  self->created = time(NULL);
  self->model = json_of_text(self->asked.request->model);
  return self;
}

static void *read_chat_completion(fields *body) {
  return read_completion(body, true);
}

static void *read_text_completion(fields *body) {
  return read_completion(body, false);
}

const endpoint chat_endpoint = {read_chat_completion, start};
const endpoint completions_endpoint = {read_text_completion, start};
