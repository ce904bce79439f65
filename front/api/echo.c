// An echo makes up to two calls: a Prefill for the log-probabilities, then a Detokenize.
#include "front/api/echo.h"

#include <math.h>

typedef struct echo echo;

struct echo {
  exchange *client;
  const decode_request *settings;
  const Sheaf__V1__Tokens *tokens;
  echoed_prompt *out;
  echo_callback *done;
  void *context;

  call *running;
  message **awaited;     // where its reply goes
  void (*next)(echo *);  // and what follows it
  message *scored, *detokenized;
};

static void finish(echo *self, const status *result) {
  message_free(self->scored);
  message_free(self->detokenized);
  self->done(self->context, result);
  free(self);
}

static void on_reply(void *context, message *reply) {
  *((echo *)context)->awaited = message_take(reply);
}

static void on_end(void *context, const status *result) {
  echo *self = context;
  exchange_forget(self->client, self->running);
  if (result->code == STATUS_OK) {
    self->next(self);
  } else {
    finish(self, result);
  }
}

static void ask(echo *self, const method *called, const message *request, message **reply,
                void (*next)(echo *)) {
  self->awaited = reply;
  self->next = next;
  call_options options = {called, request, .on_reply = on_reply, .on_end = on_end, .context = self};
  status result = exchange_call(self->client, options, &self->running);
  if (result.code != STATUS_OK) finish(self, &result);
}

// A new list of `count` copies of `*first`, then `rest`: the first token has no scores of its own.
static void *after_blanks(const void *first, size_t count, const void *rest, size_t rest_count) {
  int32_t *items = NEW_ARRAY(int32_t, count + rest_count);  // floats are as wide
  for (size_t i = 0; i < count; i++) memcpy(&items[i], first, sizeof *items);
  if (rest_count) memcpy(items + count, rest, rest_count * sizeof *items);
  return items;
}

// Off the loop.
static void assemble(void *context) {
  echo *self = context;
  const prefill_reply *scores = (prefill_reply *)self->scored;
  const detokenize_reply *texts = (detokenize_reply *)self->detokenized;
  if (!self->out->text.len) byte_string_append(&self->out->text, texts->text);
  if (scores) {
    size_t top = self->settings->top_logprobs;
    decode_reply echoed = SHEAF__V1__DECODE_RESPONSE__INIT;
    echoed.tokens = self->tokens->ids;
    echoed.n_tokens = self->tokens->n_ids;
    echoed.n_top_tokens = top * self->tokens->n_ids;
    echoed.logprobs = after_blanks(&(float){NAN}, 1, scores->logprobs, scores->n_logprobs);
    echoed.top_tokens = after_blanks(&(int32_t){0}, top, scores->top_tokens, scores->n_top_tokens);
    echoed.top_logprobs =
        after_blanks(&(float){NAN}, top, scores->top_logprobs, scores->n_top_logprobs);
    echoed.token_texts = texts->token_texts;
    echoed.n_token_texts = texts->n_token_texts;
    add_completion_scores(&self->out->scores, &echoed);
    free(echoed.logprobs);
    free(echoed.top_tokens);
    free(echoed.top_logprobs);
  }
  message_free(self->detokenized);
  self->detokenized = NULL;
}

static void on_assembled(void *self) {
  finish(self, &(status){.code = STATUS_OK});
}

static void on_detokenized(echo *self) {
  enum { SCORE_BYTES = 32 };
  size_t score_count = ((detokenize_reply *)self->detokenized)->n_token_texts;
  exchange_offload(self->client, SCORE_BYTES * score_count, assemble, on_assembled, self);
}

static void detokenize(echo *self) {
  const prefill_reply *scores = (prefill_reply *)self->scored;
  size_t top = self->settings->top_logprobs;
  detokenize_request request = SHEAF__V1__DETOKENIZE_REQUEST__INIT;
  request.model = self->settings->model;
  request.ids = self->tokens->ids;
  request.n_ids = self->tokens->n_ids;
  request.n_single_ids = scores ? request.n_ids * (top + 1) : 0;
  request.single_ids = NEW_ARRAY(int32_t, request.n_single_ids);
  for (size_t i = 0; scores && i < request.n_ids; i++) {
    int32_t *singles = request.single_ids + i * (top + 1);
    singles[0] = request.ids[i];
    if (i && top) memcpy(singles + 1, scores->top_tokens + (i - 1) * top, top * sizeof *singles);
  }
  ask(self, &inference_detokenize, &request.base, &self->detokenized, on_detokenized);
  free(request.single_ids);
}

static void score(echo *self, Sheaf__V1__Prompt *tokens) {
  prefill_request request = SHEAF__V1__PREFILL_REQUEST__INIT;
  request.model = self->settings->model;
  request.prompt = tokens;
  request.logprobs = true;
  request.top_logprobs = self->settings->top_logprobs;
  request.priority = self->settings->priority;
  request.cache_salt = self->settings->cache_salt;
  request.group_id = self->settings->group_id;
  request.no_session = true;
  ask(self, &inference_prefill, &request.base, &self->scored, detokenize);
}

void echo_start(exchange *client, const decode_request *settings, Sheaf__V1__Prompt *tokens,
                echoed_prompt *out, echo_callback *done, void *context) {
  echo *self = NEW(echo);
  *self = (echo){client, settings, tokens->tokens, out, done, .context = context};
  if (settings->logprobs) {
    score(self, tokens);
  } else if (out->text.len) {
    on_assembled(self);
  } else {
    detokenize(self);
  }
}
