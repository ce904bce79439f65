// A request first calls ListModels. Each prompt then gets a Tokenize and an echo, if it needs them,
// and a Decode for each of its choices.
//
// A prompt's other choices start only once its first has a token. They then hit the prefix cache,
// and a bad prompt is refused only once.
#include "front/api/generation.h"

#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "base/clock.h"
#include "base/random.h"
#include "front/text/spans.h"

enum {
  ECHOED_SCORE_LIMIT = 2 << 20,
  // Each layer copies a Decode's request on the loop, so a longer prompt is tokenized first.
  DIRECT_LIMIT_BYTES = 512 << 10,
  // For the same reason, further choices wait while the running ones' requests add up to this.
  RUNNING_LIMIT_BYTES = 16 << 20,
  ID_BYTES = sizeof "262144",  // about the longest id, and its comma
};

static const double KEEP_ALIVE_SECONDS = 5;  // well within the idle limits of proxies and clients
static const double STARTING_SECONDS = 1e-3;

typedef struct {
  generation base;
  exchange *client;
  int waits;
  status result;
  call *listing;
  uint32_t context_length;  // 0: unknown
  size_t echoed_scores, image_bytes;

  ARRAY(choice *) ready;  // in the order in which they may start
  size_t started_count, running_bytes, most_running_bytes;
  loop_timer *start_more;

  byte_array unsent;
  size_t held_bytes;
  loop_timer *keep_alive;
  double sent_at;
} fan_out;

static fan_out *owner_of(const generation_prompt *prompt) {
  return (fan_out *)prompt->owner;
}

// ---- The end

// Off the loop: writes the response, unless it was streamed, and frees all else.
static void wind_up(void *context) {
  fan_out *self = context;
  generation *base = &self->base;
  if (!base->asked.stream && self->result.code == STATUS_OK) {
    base->api->write_whole(base, &self->unsent);
  }
  for (size_t i = 0; i < base->choice_count; i++) {
    message_free((message *)base->choices[i].whole);
    score_lists_clear(&base->choices[i].scores);
  }
  for (size_t i = 0; i < base->asked.prompts.count; i++) {
    generation_prompt *prompt = &base->asked.prompts.items[i];
    message_free((message *)prompt->content);
    message_free((message *)prompt->format);
    free(prompt->echoed.text.data);
    score_lists_clear(&prompt->echoed.scores);
  }
  if (base->state) base->api->free_state(base->state);
  message_free(&base->asked.settings->base);
  free(base->asked.prompts.items);
  free(base->choices);
  free(base->model.data);
  free(self->ready.items);
}

static void end_exchange(void *context) {
  fan_out *self = context;
  if (exchange_is_streaming(self->client)) {
    exchange_send(self->client, &self->unsent);
    exchange_end_stream(self->client, self->result.code);
  } else if (self->result.code == STATUS_OK) {
    exchange_answer(self->client, &self->unsent);
  } else {
    exchange_fail(self->client, self->result);
  }
  free(self->unsent.items);
  free(self);
}

static void end_wait(fan_out *self, const status *result) {
  if (self->result.code == STATUS_OK && result->code != STATUS_OK) {
    self->result = *result;
    exchange_cancel(self->client, *result);
  }
  if (--self->waits > 0) return;
  loop_timer_destroy(self->start_more);
  loop_timer_destroy(self->keep_alive);
  if (exchange_is_streaming(self->client)) {
    self->base.api->write_end(&self->base, &self->result, &self->unsent);
  }
  exchange_offload(self->client, self->held_bytes, wind_up, end_exchange, self);
}

static void hold(fan_out *self, size_t size_bytes) {
  self->held_bytes += size_bytes;
  exchange_charge(self->client, size_bytes);
}

// ---- Replies

static void send_unsent(fan_out *self) {
  if (self->unsent.count) self->sent_at = clock_seconds();
  exchange_send(self->client, &self->unsent);
}

// This may send the response's 200 status, after which an error can only be reported as an event.
static void keep_alive(void *context) {
  fan_out *self = context;
  if (clock_seconds() >= self->sent_at + KEEP_ALIVE_SECONDS) {
    self->base.api->write_keep_alive(&self->base, &self->unsent);
    send_unsent(self);
  }
  loop_timer_start(self->keep_alive, self->sent_at + KEEP_ALIVE_SECONDS - clock_seconds());
}

static void keep_reply(choice *self, decode_reply *reply) {
  while (reply->n_token_texts) free(reply->token_texts[--reply->n_token_texts].data);
  reply->n_logprobs = reply->n_top_tokens = reply->n_top_logprobs = 0;
  size_t size_bytes = 2 * reply->text.len + 2 * reply->reasoning.len + ID_BYTES * reply->n_tokens;
  if (!self->whole) self->whole = NEW_MESSAGE(decode_response);
  inference_decode.merge(&self->whole->base, &reply->base);
  hold(owner_of(self->prompt), size_bytes);
}

static void make_ready(fan_out *self, choice *first, size_t count);

static void on_reply(void *context, message *received) {
  choice *self = context;
  fan_out *owner = owner_of(self->prompt);
  generation *base = &owner->base;
  decode_reply *reply = (decode_reply *)received;
  bool is_first_of_prompt = self->index % base->asked.choices_each == 0;
  base->usage.generated += reply->n_tokens;
  if (reply->usage) base->usage.reasoning += reply->usage->reasoning_tokens;
  if (reply->usage && is_first_of_prompt) base->usage.cached += reply->usage->cached_tokens;
  if (!self->replies && is_first_of_prompt) {
    base->usage.prompt += reply->length - reply->n_tokens;
    make_ready(owner, self + 1, base->asked.choices_each - 1);
  }
  if (base->asked.settings->logprobs) base->api->add_scores(&self->scores, reply);
  if (base->asked.stream) {
    base->api->write_events(base, self, reply, &owner->unsent);
    send_unsent(owner);
  } else {
    keep_reply(self, reply);
  }
  if (self->scores.size_bytes > self->charged_score_bytes) {
    hold(owner, self->scores.size_bytes - self->charged_score_bytes);
    self->charged_score_bytes = self->scores.size_bytes;
  }
  self->replies++;
}

// ---- The choices

static void start_ready(void *context);

static void on_end(void *context, const status *result) {
  choice *self = context;
  fan_out *owner = owner_of(self->prompt);
  exchange_forget(owner->client, self->running);
  owner->running_bytes -= self->request_bytes;
  if (owner->started_count < owner->ready.count) loop_timer_start(owner->start_more, 0);
  end_wait(owner, result);
}

static void start_choice(fan_out *owner, choice *self) {
  const generation_prompt *prompt = self->prompt;
  decode_request request = *owner->base.asked.settings;
  Sheaf__V1__Sampling rules = *request.sampling;
  rules.seed += self->index % owner->base.asked.choices_each;
  request.sampling = &rules;
  if (prompt->format) request.reply_format = prompt->format;
  if (prompt->content->kind_case == SHEAF__V1__PROMPT__KIND_TOKENS) {
    self->request_bytes = protobuf_c_message_get_packed_size(&request.base) +
                          sizeof(int32_t) * prompt->content->tokens->n_ids;
  }
  request.prompt = prompt->content;
  self->scores.characters = prompt->echoed.scores.characters;
  call_options options = {&inference_decode, &request.base, .on_reply = on_reply, .on_end = on_end,
                          .context = self};
  status result = exchange_call(owner->client, options, &self->running);
  if (result.code != STATUS_OK) {
    end_wait(owner, &result);
    return;
  }
  owner->running_bytes += self->request_bytes;
  if (owner->running_bytes <= owner->most_running_bytes) return;
  hold(owner, owner->running_bytes - owner->most_running_bytes);
  owner->most_running_bytes = owner->running_bytes;
}

// Starts what it can in a millisecond, and leaves the rest to a later turn of the loop.
static void start_ready(void *context) {
  fan_out *self = context;
  self->waits++;
  double deadline = clock_seconds() + STARTING_SECONDS;
  while (self->started_count < self->ready.count && self->running_bytes < RUNNING_LIMIT_BYTES) {
    if (clock_seconds() > deadline) {
      loop_timer_start(self->start_more, 0);
      break;
    }
    start_choice(self, self->ready.items[self->started_count++]);
  }
  end_wait(self, &(status){.code = STATUS_OK});
}

static void make_ready(fan_out *self, choice *first, size_t count) {
  if (!count) return;
  for (size_t i = 0; i < count; i++) ARRAY_PUSH(&self->ready, first + i);
  self->waits += (int)count;
  if (self->base.choice_count == 1) {
    start_ready(self);
  } else {
    loop_timer_start(self->start_more, 0);
  }
}

// ---- The prompts

static void on_prepared(void *context, const status *result) {
  generation_prompt *prompt = context;
  fan_out *self = owner_of(prompt);
  const generation_request *asked = &self->base.asked;
  if (result->code == STATUS_OK) {
    // What a whole response repeats in each choice.
    size_t size_bytes = prompt->echoed.text.len + prompt->echoed.scores.size_bytes +
                        (asked->returns_ids ? ID_BYTES * prompt->content->tokens->n_ids : 0);
    hold(self, size_bytes * (asked->stream ? 1 : asked->choices_each));
    make_ready(self, &self->base.choices[(prompt - asked->prompts.items) * asked->choices_each], 1);
  }
  end_wait(self, result);
}

static status check_tokens(fan_out *self, size_t count) {
  const generation_request *asked = &self->base.asked;
  if (self->context_length) TRY(check_context(count, self->context_length));
  if (!asked->echo || !asked->settings->logprobs) return ok();
  size_t most_tokens = 1 + scored_token_limit(asked->settings->top_logprobs);  // one has no score
  if (count > most_tokens) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "with logprobs of %u, an echoed prompt may have at most %zu tokens",
                   asked->settings->top_logprobs, most_tokens);
  }
  self->echoed_scores += count * (asked->settings->top_logprobs + 1) * asked->choices_each;
  if (self->echoed_scores <= ECHOED_SCORE_LIMIT) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "a request may echo at most %d log-probabilities",
                 ECHOED_SCORE_LIMIT);
}

static void on_tokenized(void *context, const status *tokenized) {
  generation_prompt *prompt = context;
  fan_out *self = owner_of(prompt);
  exchange_forget(self->client, prompt->tokenizing);
  status result = *tokenized;
  if (result.code == STATUS_OK) result = check_tokens(self, prompt->content->tokens->n_ids);
  if (result.code == STATUS_OK && self->base.asked.echo) {
    echo_start(self->client, self->base.asked.settings, prompt->content, &prompt->echoed,
               on_prepared, prompt);
  } else {
    on_prepared(prompt, &result);
  }
}

static void on_tokens(void *context, message *received) {
  generation_prompt *prompt = context;
  tokenize_reply *reply = (tokenize_reply *)received;
  Sheaf__V1__Tokens *tokens = prompt->content->tokens = NEW_MESSAGE(tokens);
  prompt->content->kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  tokens->ids = reply->ids;
  tokens->n_ids = reply->n_ids;
  MOVE_ITEMS(tokens, reply, images);
  prompt->format = reply->reply_format;
  reply->ids = NULL;
  reply->reply_format = NULL;
  hold(owner_of(prompt), sizeof(int32_t) * tokens->n_ids);
}

static void tokenize(fan_out *self, generation_prompt *prompt) {
  tokenize_request *request = NEW_MESSAGE(tokenize_request);
  byte_string_append(&request->model, self->base.asked.settings->model);
  if (prompt->content->kind_case == SHEAF__V1__PROMPT__KIND_CHAT) {
    request->chat = prompt->content->chat;
  } else {
    request->text = prompt->content->text;
  }
  request->return_image_data = true;
  sheaf__v1__prompt__init(prompt->content);
  call_options options = {&inference_tokenize,    &request->base,    .on_reply = on_tokens,
                          .on_end = on_tokenized, .context = prompt, .takes_request = true};
  status result = exchange_call(self->client, options, &prompt->tokenizing);
  if (result.code != STATUS_OK) end_wait(self, &result);
}

static void start_prompts(fan_out *self) {
  generation *base = &self->base;
  const generation_request *asked = &base->asked;
  base->choice_count = asked->prompts.count * asked->choices_each;
  base->choices = NEW_ARRAY(choice, base->choice_count);
  for (size_t i = 0; i < base->choice_count; i++) {
    base->choices[i] = (choice){i, .prompt = &asked->prompts.items[i / asked->choices_each]};
  }
  if (base->choice_count > 1) asked->settings->group_id = secret_bits();
  bool needs_tokens = base->choice_count > 1 || asked->echo || asked->returns_ids ||
                      exchange_body_bytes(self->client) > DIRECT_LIMIT_BYTES;
  for (size_t i = 0; i < asked->prompts.count; i++) {
    generation_prompt *prompt = &asked->prompts.items[i];
    prompt->owner = base;
    self->waits++;
    if (prompt->content->kind_case == SHEAF__V1__PROMPT__KIND_TOKENS) {
      on_tokenized(prompt, &(status){.code = STATUS_OK});
    } else if (needs_tokens) {
      tokenize(self, prompt);
    } else {
      on_prepared(prompt, &(status){.code = STATUS_OK});
    }
  }
}

// ---- The request

// A model that is not listed is left for the calls to refuse.
static void on_models(void *context, message *received) {
  fan_out *self = context;
  const list_models_reply *reply = (list_models_reply *)received;
  byte_string *name = &self->base.model;
  for (size_t i = 0; i < reply->n_models; i++) {
    const Sheaf__V1__Model *model = reply->models[i];
    if (!name->len) byte_string_append(name, model->name);
    if (spans_equal(span_of_bytes(*name), span_of_bytes(model->name)) ||
        spans_equal(span_of_bytes(*name), span_of_bytes(model->fingerprint))) {
      self->context_length = model->context_length;
    }
  }
}

static void on_listed(void *context, const status *result) {
  fan_out *self = context;
  exchange_forget(self->client, self->listing);
  if (result->code == STATUS_OK) start_prompts(self);
  end_wait(self, result);
}

void generation_start_route(void *task, exchange *client, const status *fault) {
  fan_out *self = task;
  self->client = client;
  self->waits = 1;
  exchange_set_model(client, self->base.model);
  self->start_more = loop_timer_create(exchange_loop(client), start_ready, self);
  if (self->base.asked.stream) {
    self->sent_at = clock_seconds();
    self->keep_alive = loop_timer_create(exchange_loop(client), keep_alive, self);
    loop_timer_start(self->keep_alive, KEEP_ALIVE_SECONDS);
  }
  list_models_request request = SHEAF__V1__LIST_MODELS_REQUEST__INIT;
  call_options options = {&inference_list_models, &request.base, .on_reply = on_models,
                          .on_end = on_listed, .context = self};
  status result =
      fault->code == STATUS_OK ? exchange_discount_images(client, self->image_bytes) : *fault;
  if (result.code == STATUS_OK) result = exchange_call(client, options, &self->listing);
  if (result.code == STATUS_OK) return;
  self->held_bytes = exchange_body_bytes(client);  // to free
  end_wait(self, &result);
}

Sheaf__V1__Prompt *add_prompt(generation_request *self, Sheaf__V1__Prompt__KindCase kind) {
  Sheaf__V1__Prompt *content = NEW_MESSAGE(prompt);
  content->kind_case = kind;
  ARRAY_PUSH(&self->prompts, (generation_prompt){.content = content});
  return content;
}

void *generation_read(const void *api, span body, status *fault) {
  fan_out *self = NEW(fan_out);
  generation *base = &self->base;
  base->api = api;
  base->asked = (generation_request){NEW_MESSAGE(decode_request), .choices_each = 1};
  snprintf(base->id, sizeof base->id, "%s%016" PRIx64 "%016" PRIx64, base->api->id_prefix,
           secret_bits(), secret_bits());
  base->created = time(NULL);
  fields top = fields_of_body(body, fault);
  base->api->read(&top, base);
  if (base->asked.prompts.count * base->asked.choices_each > CHOICE_LIMIT) {
    fields_refuse(&top, "a request may ask for at most %d choices in all", CHOICE_LIMIT);
  }
  fields_finish(&top);
  for (size_t i = 0; i < base->asked.prompts.count; i++) {
    Sheaf__V1__Prompt *content = base->asked.prompts.items[i].content;
    self->image_bytes += images_of_prompt(content).size_bytes;
    message_freeze(&content->base);
  }
  byte_string_append(&base->model, base->asked.settings->model);
  return self;
}
