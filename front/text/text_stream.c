#include "front/text/text_stream.h"

#include <math.h>

#include "base/numbers.h"
#include "front/text/constraint.h"
#include "front/text/reply_reader.h"
#include "front/text/reply_writer.h"
#include "front/text/spans.h"
#include "front/text/text_calls.h"

// About a millisecond of the loop's time.
enum { REREAD_TOKENS_AT_ONCE = 2048 };

// How far past its budget the reasoning may run to finish a character or a marker.
enum { BUDGET_GRACE_TOKENS = 16 };

typedef struct {
  const language *lang;
  service *below;
  call *incoming, *inner;
  const decode_request *request;
  char *grammar;  // of its `constraint`, or NULL
  reply_reader reader;
  reply_writer writer;
  Sheaf__V1__Usage usage;
  size_t earlier_reasoning_tokens;  // those of the call that this one resumes
  ARRAY(byte_string) token_texts;   // of the reply in hand

  token_array sent;  // kept only under a thinking budget
  bool has_closed_reasoning;
  bool resumes;  // once the call below has ended
} text_stream;

static void text_stream_free(text_stream *self) {
  reply_reader_deinit(&self->reader);
  reply_writer_deinit(&self->writer);
  free(self->token_texts.items);
  free(self->sent.items);
  free(self->grammar);
  free(self);
}

static void end(text_stream *self, status result) {
  call_finish(self->incoming, result);
  text_stream_free(self);
}

static bool has_budget(const text_stream *self) {
  return self->reader.parser && self->request->optional_thinking_token_budget_case;
}

static bool is_budget_spent(const text_stream *self) {
  const reply_reader *reader = &self->reader;
  size_t budget = self->request->thinking_token_budget;
  if (!has_budget(self) || reader->reasoning_tokens < budget) return false;
  bool is_midway = reply_parser_is_undecided(reader->parser) ||
                   detokenizer_is_within_character(reader->detokenizer);
  return reply_parser_in_reasoning(reader->parser) &&
         (!is_midway || reader->reasoning_tokens >= budget + BUDGET_GRACE_TOKENS);
}

// ---- Replies

static void name_tokens(text_stream *self, decode_reply *reply) {
  const tokenizer *vocabulary = self->lang->vocabulary;
  self->token_texts.count = 0;
  for (size_t i = 0, top = 0; i < reply->n_tokens; i++) {
    ARRAY_PUSH(&self->token_texts, token_text(vocabulary, reply->tokens[i]));
    for (; top < (i + 1) * (reply->n_top_tokens / reply->n_tokens); top++) {
      ARRAY_PUSH(&self->token_texts, token_text(vocabulary, reply->top_tokens[top]));
    }
  }
  reply->token_texts = self->token_texts.items;
  reply->n_token_texts = self->token_texts.count;
}

// Reads the reply's tokens, and drops those after one that ends the reply or spends the budget.
static void take_tokens(text_stream *self, decode_reply *reply, bool heeds_budget) {
  size_t used = 0, top_count = reply->n_tokens ? reply->n_top_tokens / reply->n_tokens : 0;
  bool has_end = FINISHED(reply, EOS);
  while (used < reply->n_tokens && !reply_reader_has_ended(&self->reader) &&
         !(heeds_budget && is_budget_spent(self))) {
    reply_reader_take(&self->reader, reply->tokens[used], has_end && used + 1 == reply->n_tokens);
    used++;
  }
  if (used < reply->n_tokens) {
    reply->finish_reason = FINISH_REASON(UNSPECIFIED);
  }
  reply->n_tokens = used;
  reply->n_logprobs = MIN(reply->n_logprobs, used);
  reply->n_top_tokens = reply->n_top_logprobs = used * top_count;
  if (has_budget(self)) ARRAY_APPEND(&self->sent, reply->tokens, used);
}

static void finish_reply(text_stream *self, decode_reply *reply) {
  reply_reader *reader = &self->reader;
  bool has_end = FINISHED(reply, EOS);
  reply_reader_finish(reader, !has_end);
  bool ends_early = reply_reader_has_ended(reader);
  if (reply_reader_has_called(reader) && (ends_early || has_end)) {
    reply->finish_reason = FINISH_REASON(TOOL_CALLS);
  } else if (ends_early) {
    reply->finish_reason = FINISH_REASON(STOP);
  }
  reply->stop_string = bytes_of_span(detokenizer_stop_string(reader->detokenizer));
  self->usage.reasoning_tokens = reader->reasoning_tokens - self->earlier_reasoning_tokens;
  reply->usage = &self->usage;
}

// Returns whether it was the last reply.
static bool pass_on(text_stream *self, decode_reply reply, bool heeds_budget) {
  take_tokens(self, &reply, heeds_budget);
  bool is_last = reply.finish_reason || reply_reader_has_ended(&self->reader);
  if (is_last) finish_reply(self, &reply);
  if (self->request->optional_top_logprobs_case) name_tokens(self, &reply);
  send_reply(&self->writer, self->incoming, reply, &self->reader.events);
  reply_events_clear(&self->reader.events);
  return is_last;
}

// Sends tokens that the model did not draw. Each is reported with a probability of 1.
static bool pass_on_forced(text_stream *self, const token_array *forced) {
  const decode_request *request = self->request;
  size_t room = request->max_tokens - self->sent.count, count = MIN(forced->count, room);
  decode_reply reply = SHEAF__V1__DECODE_RESPONSE__INIT;
  reply.tokens = forced->items;
  reply.n_tokens = count;
  if (count == room) reply.finish_reason = FINISH_REASON(LENGTH);
  reply.n_logprobs = request->logprobs ? count : 0;
  reply.logprobs = NEW_ARRAY(float, count);
  reply.n_top_tokens = reply.n_top_logprobs = count * request->top_logprobs;
  reply.top_tokens = NEW_ARRAY(int32_t, reply.n_top_tokens);
  reply.top_logprobs = NEW_ARRAY(float, reply.n_top_tokens);
  for (size_t i = 0; i < reply.n_top_tokens; i++) {
    reply.top_tokens[i] = forced->items[i / request->top_logprobs];
    reply.top_logprobs[i] = i % request->top_logprobs ? -INFINITY : 0;
  }
  bool is_last = pass_on(self, reply, false);
  free(reply.logprobs);
  free(reply.top_tokens);
  free(reply.top_logprobs);
  return is_last;
}

static status close_reasoning(text_stream *self) {
  token_array closing = {0};
  status result = chat_close_reasoning(self->lang->chat, self->has_closed_reasoning, &closing);
  self->has_closed_reasoning = true;
  self->resumes = result.code == STATUS_OK && !pass_on_forced(self, &closing);
  free(closing.items);
  return result;
}

static void on_reply(void *context, message *received) {
  text_stream *self = context;
  decode_reply reply = *(decode_reply *)received;
  if (self->has_closed_reasoning) reply.usage = NULL;  // only the first call's usage counts
  if (reply.usage) self->usage.cached_tokens = reply.usage->cached_tokens;
  if (pass_on(self, reply, true)) {
    if (!reply.finish_reason) call_cancel(self->inner, ok());
  } else if (is_budget_spent(self)) {
    call_cancel(self->inner, close_reasoning(self));
  }
}

// ---- The call below

static status call_below(text_stream *self);

static void on_end(void *context, const status *ended) {
  text_stream *self = context;
  bool resumes = self->resumes && ended->code == STATUS_OK && !call_cancelled(self->incoming);
  self->resumes = false;
  status result = resumes ? call_below(self) : *ended;
  if (!resumes || result.code != STATUS_OK) end(self, result);
}

static status call_below(text_stream *self) {
  decode_request request = *self->request;
  request.n_stop = 0;
  request.optional_thinking_token_budget_case =
      SHEAF__V1__DECODE_REQUEST__OPTIONAL_THINKING_TOKEN_BUDGET__NOT_SET;
  Sheaf__V1__ReplyFormat format = SHEAF__V1__REPLY_FORMAT__INIT;
  if (self->grammar) {
    format.grammar = byte_string_of(self->grammar);
    request.reply_format = &format;
    request.constraint = NULL;
  }
  token_array longer = {0};
  resumed_prompt storage;
  if (self->sent.count) {
    ARRAY_APPEND(&longer, request.prompt->tokens->ids, request.prompt->tokens->n_ids);
    ARRAY_APPEND(&longer, self->sent.items, self->sent.count);
    resume_decode(&request, longer.items, longer.count, &storage);
  }
  call_options options = {
      .method = &inference_decode,
      .request = &request.base,
      .parent = self->incoming,
      .on_reply = on_reply,
      .on_end = on_end,
      .context = self,
  };
  status result = call_start(self->below, &options, &self->inner);
  free(longer.items);
  return result;
}

static void read_on(void *context);

// A call that resumes another first goes over what that one generated, a part at a time.
static status read_earlier_tokens(text_stream *self) {
  const Sheaf__V1__Tokens *list = self->request->prompt->tokens;
  size_t at = generation_start(self->request) + self->reader.token_count;
  for (size_t limit = at + REREAD_TOKENS_AT_ONCE; at < list->n_ids; at++) {
    if (at == limit) {
      loop_post(self->below->loop, read_on, self);
      return ok();
    }
    reply_reader_take(&self->reader, list->ids[at], false);
  }
  reply_reader_forget(&self->reader);
  self->earlier_reasoning_tokens = self->reader.reasoning_tokens;
  return call_below(self);
}

static void read_on(void *context) {
  text_stream *self = context;
  status result = call_cancelled(self->incoming) ? failure(STATUS_CANCELLED, "cancelled")
                                                 : read_earlier_tokens(self);
  if (result.code != STATUS_OK) end(self, result);
}

status text_stream_start(const language *lang, service *below, call *incoming) {
  text_stream *self = NEW(text_stream);
  *self = (text_stream){lang, below, incoming,
                        .request = (const decode_request *)call_request(incoming),
                        .usage = SHEAF__V1__USAGE__INIT};
  status result = reply_reader_init(&self->reader, lang, self->request);
  if (result.code == STATUS_OK) result = constraint_grammar(self->request, &self->grammar);
  if (result.code == STATUS_OK) result = read_earlier_tokens(self);
  if (result.code != STATUS_OK) text_stream_free(self);
  return result;
}
