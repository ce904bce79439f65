// The calls, each where it is needed: Tokenize, Prefill, Release of its session, Detokenize.
#include "front/http/echo.h"

#include <math.h>

#include "base/memory.h"

typedef struct echo echo;

struct echo {
  exchange *client;
  const decode_request *request;
  Sheaf__V1__Prompt *prompt;
  echo_callback *done;
  void *context;

  call *running;
  message **awaited;     // where its reply goes
  void (*next)(echo *);  // and what follows it
  message *tokenized, *scored, *released, *spelled;
  Sheaf__V1__Tokens tokens;
};

static void finish(echo *self, const decode_reply *echoed, const status *result) {
  message *copy = echoed ? message_copy(&echoed->base) : NULL;
  message_free(self->tokenized);
  message_free(self->scored);
  message_free(self->released);
  message_free(self->spelled);
  self->done(self->context, (decode_reply *)copy, result);
  free(self);
}

static void on_reply(void *context, message *reply) {
  *((echo *)context)->awaited = message_take(reply);
}

static void on_end(void *context, const status *result) {
  echo *self = context;
  exchange_forget(self->client, self->running);
  self->running = NULL;
  if (result->code == STATUS_OK) {
    self->next(self);
  } else {
    finish(self, NULL, result);
  }
}

static void ask(echo *self, const method *called, const message *request, message **reply,
                void (*next)(echo *)) {
  self->awaited = reply;
  self->next = next;
  call_options options = {called, request, .on_reply = on_reply, .on_end = on_end, .context = self};
  status result = called == &inference_release
                      ? exchange_clean_up(self->client, options)
                      : exchange_call(self->client, options, &self->running);
  if (result.code != STATUS_OK) finish(self, NULL, &result);
}

// A list with `count` items of `first` before the others, for the token that has no scores.
static void *after_blanks(const void *first, size_t count, const void *rest, size_t rest_count) {
  int32_t *items = NEW_ARRAY(int32_t, count + rest_count);  // floats are as wide
  for (size_t i = 0; i < count; i++) memcpy(&items[i], first, sizeof *items);
  if (rest_count) memcpy(items + count, rest, rest_count * sizeof *items);
  return items;
}

static void assemble(echo *self) {
  const prefill_reply *scores = (prefill_reply *)self->scored;
  const detokenize_reply *texts = (detokenize_reply *)self->spelled;
  decode_reply echoed = SHEAF__V1__DECODE_RESPONSE__INIT;
  bool is_text = self->prompt->kind_case == SHEAF__V1__PROMPT__KIND_TEXT;
  echoed.text = is_text ? self->prompt->text : texts->text;
  if (scores) {
    size_t top = self->request->top_logprobs;
    echoed.tokens = self->tokens.ids;
    echoed.n_tokens = echoed.n_logprobs = self->tokens.n_ids;
    echoed.n_top_tokens = echoed.n_top_logprobs = top * self->tokens.n_ids;
    echoed.logprobs = after_blanks(&(float){NAN}, 1, scores->logprobs, scores->n_logprobs);
    echoed.top_tokens = after_blanks(&(int32_t){0}, top, scores->top_tokens, scores->n_top_tokens);
    echoed.top_logprobs =
        after_blanks(&(float){NAN}, top, scores->top_logprobs, scores->n_top_logprobs);
    echoed.token_texts = texts->token_texts;
    echoed.n_token_texts = texts->n_token_texts;
  }
  finish(self, &echoed, &(status){.code = STATUS_OK});
  free(echoed.logprobs);
  free(echoed.top_tokens);
  free(echoed.top_logprobs);
}

static void spell(echo *self) {
  const prefill_reply *scores = (prefill_reply *)self->scored;
  size_t top = self->request->top_logprobs;
  ARRAY(int32_t) singles = {0};
  for (size_t i = 0; scores && i < self->tokens.n_ids; i++) {
    ARRAY_PUSH(&singles, self->tokens.ids[i]);
    for (size_t j = 0; j < top; j++)
      ARRAY_PUSH(&singles, i ? scores->top_tokens[(i - 1) * top + j] : 0);
  }
  detokenize_request request = SHEAF__V1__DETOKENIZE_REQUEST__INIT;
  request.model = self->request->model;
  request.ids = self->tokens.ids;
  request.n_ids = self->tokens.n_ids;
  request.single_ids = singles.items;
  request.n_single_ids = singles.count;
  ask(self, &inference_detokenize, &request.base, &self->spelled, assemble);
  free(singles.items);
}

static void release(echo *self) {
  release_request request = SHEAF__V1__RELEASE_REQUEST__INIT;
  request.session_id = ((prefill_reply *)self->scored)->session_id;
  ask(self, &inference_release, &request.base, &self->released, spell);
}

static void score(echo *self) {
  if (self->tokenized) {
    self->tokens.ids = ((tokenize_reply *)self->tokenized)->ids;
    self->tokens.n_ids = ((tokenize_reply *)self->tokenized)->n_ids;
  }
  Sheaf__V1__Prompt prompt = SHEAF__V1__PROMPT__INIT;
  prompt.kind_case = SHEAF__V1__PROMPT__KIND_TOKENS;
  prompt.tokens = &self->tokens;
  prefill_request request = SHEAF__V1__PREFILL_REQUEST__INIT;
  request.model = self->request->model;
  request.prompt = &prompt;
  request.logprobs = true;
  request.top_logprobs = self->request->top_logprobs;
  ask(self, &inference_prefill, &request.base, &self->scored, release);
}

static void tokenize(echo *self) {
  tokenize_request request = SHEAF__V1__TOKENIZE_REQUEST__INIT;
  request.model = self->request->model;
  request.text = self->prompt->text;
  ask(self, &inference_tokenize, &request.base, &self->tokenized, score);
}

void echo_start(exchange *client, const decode_request *request, Sheaf__V1__Prompt *prompt,
                echo_callback *done, void *context) {
  echo *self = NEW(echo);
  *self = (echo){client, request, prompt, done, context, .tokens = SHEAF__V1__TOKENS__INIT};
  if (prompt->kind_case == SHEAF__V1__PROMPT__KIND_TEXT) {
    (request->logprobs ? tokenize : assemble)(self);
  } else {
    self->tokens = *prompt->tokens;
    (request->logprobs ? score : spell)(self);
  }
}
