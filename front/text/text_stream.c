#include "front/text/text_stream.h"

#include "base/numbers.h"
#include "base/random.h"
#include "front/text/text_calls.h"
#include "text/chat/reply_parser.h"
#include "text/tokenizer/detokenizer.h"

// Mistral's templates take no other length.
enum { CALL_ID_LENGTH = 9 };

typedef struct {
  Sheaf__V1__ToolCall message;
  char id[CALL_ID_LENGTH];
} sent_call;

typedef struct {
  call *incoming, *inner;
  const decode_request *request;
  const tokenizer *vocabulary;
  detokenizer *detokenizer;
  reply_parser *parser;  // NULL unless the reply is to a chat
  bool stopped, has_called;

  // Of the reply in hand.
  reply_parts parts;
  ARRAY(byte_string) token_texts;
} text_stream;

static void text_stream_free(text_stream *self) {
  detokenizer_destroy(self->detokenizer);
  reply_parser_destroy(self->parser);
  reply_parts_deinit(&self->parts);
  free(self->token_texts.items);
  free(self);
}

static void take(text_stream *self, text_piece piece) {
  span text = {piece.text, piece.size_bytes};
  if (self->parser) {
    reply_parser_text(self->parser, text);
  } else {
    append_span(&self->parts.content, text);
  }
  self->stopped = piece.stopped;
}

static void take_token(text_stream *self, int32_t token) {
  span name = self->parser ? tokenizer_control_name(self->vocabulary, token) : SPAN("");
  take(self, name.size ? detokenizer_finish(self->detokenizer)
                       : detokenizer_push(self->detokenizer, token));
  if (name.size && !self->stopped) reply_parser_control(self->parser, name);
}

static bool has_last_call(const text_stream *self) {
  return self->parts.calls.count && self->request->reply_format->one_tool_call;
}

// Keeps the tokens up to the one that ends the reply, and returns whether one did.
static bool take_tokens(text_stream *self, decode_reply *reply) {
  size_t used = 0, top_count = reply->n_tokens ? reply->n_top_tokens / reply->n_tokens : 0;
  while (used < reply->n_tokens && !self->stopped && !has_last_call(self)) {
    take_token(self, reply->tokens[used++]);
  }
  reply->n_tokens = used;
  reply->n_logprobs = MIN(reply->n_logprobs, used);
  reply->n_top_tokens = reply->n_top_logprobs = used * top_count;
  if (reply->finish_reason && !self->stopped) take(self, detokenizer_finish(self->detokenizer));
  bool ends_early = self->stopped || has_last_call(self);
  if (self->parser && (ends_early || reply->finish_reason)) reply_parser_finish(self->parser);
  return ends_early;
}

static void name_tokens(text_stream *self, decode_reply *reply) {
  self->token_texts.count = 0;
  for (size_t i = 0, top = 0; i < reply->n_tokens; i++) {
    ARRAY_PUSH(&self->token_texts, token_text(self->vocabulary, reply->tokens[i]));
    for (; top < (i + 1) * (reply->n_top_tokens / reply->n_tokens); top++) {
      ARRAY_PUSH(&self->token_texts, token_text(self->vocabulary, reply->top_tokens[top]));
    }
  }
  reply->token_texts = self->token_texts.items;
  reply->n_token_texts = self->token_texts.count;
}

static void describe_call(const tool_call *parsed, sent_call *out) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  uint64_t bits = secret_bits();
  for (int i = 0; i < CALL_ID_LENGTH; i++, bits /= sizeof letters - 1) {
    out->id[i] = letters[bits % (sizeof letters - 1)];
  }
  sheaf__v1__tool_call__init(&out->message);
  out->message.id = (byte_string){.len = CALL_ID_LENGTH, .data = (uint8_t *)out->id};
  out->message.name = byte_string_of(parsed->name);
  out->message.arguments = byte_string_of(parsed->arguments);
}

static void send_with_calls(text_stream *self, decode_reply *reply) {
  reply->n_tool_calls = has_last_call(self) ? 1 : self->parts.calls.count;
  reply->tool_calls = NEW_ARRAY(Sheaf__V1__ToolCall *, reply->n_tool_calls);
  sent_call *calls = NEW_ARRAY(sent_call, reply->n_tool_calls);
  for (size_t i = 0; i < reply->n_tool_calls; i++) {
    describe_call(&self->parts.calls.items[i], &calls[i]);
    reply->tool_calls[i] = &calls[i].message;
  }
  call_reply(self->incoming, &reply->base);
  free(reply->tool_calls);
  free(calls);
}

static byte_string bytes_of(const byte_array *text) {
  return (byte_string){.len = text->count, .data = (uint8_t *)text->items};
}

static void on_reply(void *context, message *received) {
  text_stream *self = context;
  decode_reply reply = *(decode_reply *)received;
  reply_parts_clear(&self->parts);
  bool ends_early = take_tokens(self, &reply);
  self->has_called |= self->parts.calls.count > 0;
  if (self->has_called &&
      (ends_early || reply.finish_reason == SHEAF__V1__FINISH_REASON__FINISH_REASON_EOS)) {
    reply.finish_reason = SHEAF__V1__FINISH_REASON__FINISH_REASON_TOOL_CALLS;
  } else if (ends_early) {
    reply.finish_reason = SHEAF__V1__FINISH_REASON__FINISH_REASON_STOP;
  }
  if (ends_early) call_cancel(self->inner, ok());
  reply.text = bytes_of(&self->parts.content);
  reply.reasoning = bytes_of(&self->parts.reasoning);
  if (self->request->optional_top_logprobs_case) name_tokens(self, &reply);
  if (self->parts.calls.count) {
    send_with_calls(self, &reply);
  } else {
    call_reply(self->incoming, &reply.base);
  }
}

static void on_end(void *context, const status *result) {
  text_stream *self = context;
  call_finish(self->incoming, *result);
  text_stream_free(self);
}

static status check_stops(const decode_request *request) {
  if (request->n_stop > MAX_STOP_STRINGS) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "there are %zu stop strings, but at most %d are allowed", request->n_stop,
                   MAX_STOP_STRINGS);
  }
  for (size_t i = 0; i < request->n_stop; i++) {
    byte_string stop = request->stop[i];
    if (stop.len > 0 && memchr(stop.data, '\0', stop.len)) {
      return failure(STATUS_INVALID_ARGUMENT, "a stop string holds a NUL");
    }
  }
  return ok();
}

static status create_detokenizer(const tokenizer *vocabulary, const decode_request *request,
                                 detokenizer **out) {
  TRY(check_stops(request));
  char *stops[MAX_STOP_STRINGS];
  for (size_t i = 0; i < request->n_stop; i++) {
    stops[i] = duplicate(request->stop[i].data, request->stop[i].len);
  }
  detokenizer_options options = {
      .prompt = request->prompt->tokens->ids,
      .prompt_count =
          request->reply_format ? generation_start(request) : request->prompt->tokens->n_ids,
      .stops = (const char *const *)stops,
      .stop_count = request->n_stop,
  };
  status result = detokenizer_create(vocabulary, options, out);
  for (size_t i = 0; i < request->n_stop; i++) free(stops[i]);
  return result;
}

// A call that resumes another first goes over what that one generated.
static void start_parser(text_stream *self, const chat_style *style) {
  const decode_request *request = self->request;
  const Sheaf__V1__Tokens *list = request->prompt->tokens;
  size_t from = generation_start(request);
  self->parser = reply_parser_create(style, list->ids, from, &self->parts);
  for (size_t i = 0; i < request->reply_format->n_tools; i++) {
    byte_string name = request->reply_format->tools[i];
    if (name.len) reply_parser_allow_tool(self->parser, (span){(const char *)name.data, name.len});
  }
  for (size_t i = from; i < list->n_ids && !self->stopped; i++) take_token(self, list->ids[i]);
  self->has_called = self->parts.calls.count > 0;
}

status text_stream_start(const language *lang, service *below, call *incoming) {
  decode_request request = *(const decode_request *)call_request(incoming);
  detokenizer *stream;
  TRY(create_detokenizer(lang->vocabulary, &request, &stream));
  request.n_stop = 0;

  text_stream *self = NEW(text_stream);
  self->incoming = incoming;
  self->request = (const decode_request *)call_request(incoming);
  self->vocabulary = lang->vocabulary;
  self->detokenizer = stream;
  if (request.reply_format) start_parser(self, lang->chat);
  call_options options = {
      .method = &inference_decode,
      .request = &request.base,
      .parent = incoming,
      .on_reply = on_reply,
      .on_end = on_end,
      .context = self,
  };
  status result = call_start(below, &options, &self->inner);
  if (result.code != STATUS_OK) text_stream_free(self);
  return result;
}
