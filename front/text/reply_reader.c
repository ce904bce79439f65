#include "front/text/reply_reader.h"

#include "front/text/spans.h"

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

static status create_detokenizer(reply_reader *self, size_t prompt_count) {
  const decode_request *request = self->request;
  TRY(check_stops(request));
  char *stops[MAX_STOP_STRINGS];
  for (size_t i = 0; i < request->n_stop; i++) {
    stops[i] = duplicate(request->stop[i].data, request->stop[i].len);
  }
  detokenizer_options options = {request->prompt->tokens->ids, prompt_count,
                                 (const char *const *)stops, request->n_stop};
  status result = detokenizer_create(self->vocabulary, options, &self->detokenizer);
  for (size_t i = 0; i < request->n_stop; i++) free(stops[i]);
  return result;
}

// A signature is parsed on the loop, at each call of its tool.
static status check_format(const Sheaf__V1__ReplyFormat *format) {
  enum { SIGNATURE_LIMIT_BYTES = 64 << 10 };
  if (format->n_tools > TOOL_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT, "there are more than %d tools", TOOL_LIMIT);
  }
  for (size_t i = 0; i < format->n_signatures; i++) {
    if (format->signatures[i].len <= SIGNATURE_LIMIT_BYTES) continue;
    return failure(STATUS_INVALID_ARGUMENT, "the names of a tool's parameters take over %d KiB",
                   SIGNATURE_LIMIT_BYTES >> 10);
  }
  return ok();
}

static status create_parser(reply_reader *self, const chat_style *style) {
  const Sheaf__V1__ReplyFormat *format = self->request->reply_format;
  TRY(check_format(format));
  self->tools = NEW_ARRAY(reply_tool, format->n_tools);
  for (size_t i = 0; i < format->n_tools; i++) {
    byte_string signature = i < format->n_signatures ? format->signatures[i] : (byte_string){0};
    self->tools[i] = (reply_tool){span_of_bytes(format->tools[i]), span_of_bytes(signature)};
  }
  reply_options options = {
      .prompt = self->request->prompt->tokens->ids,
      .prompt_count = generation_start(self->request),
      .continues = (block_type)format->continues,
      .tools = self->tools,
      .tool_count = format->n_tools,
      .one_call = format->one_tool_call,
      .constrained = format->grammar.len > 0,
      .verbatim_text = format->verbatim_text,
  };
  self->parser = reply_parser_create(style, &options, &self->events);
  return ok();
}

// Without a parser, what an earlier call generated need not be read again.
status reply_reader_init(reply_reader *self, const language *lang, const decode_request *request) {
  *self = (reply_reader){request, .vocabulary = lang->vocabulary};
  size_t start = generation_start(request);
  if (!request->reply_format) self->token_count = request->prompt->tokens->n_ids - start;
  TRY(create_detokenizer(self, start + self->token_count));
  return request->reply_format ? create_parser(self, lang->chat) : ok();
}

void reply_reader_deinit(reply_reader *self) {
  detokenizer_destroy(self->detokenizer);
  reply_parser_destroy(self->parser);
  reply_events_deinit(&self->events);
  free(self->tools);
  free(self->unshown.items);
}

static void take_piece(reply_reader *self, text_piece piece) {
  span text = {piece.text, piece.size_bytes};
  if (!self->parser) {
    add_delta(&self->events, text);
    return;
  }
  size_t done = 0;
  for (size_t i = 0; i < piece.control_count; i++) {
    text_range name = piece.controls[i];
    reply_parser_text(self->parser, span_slice(text, done, name.start));
    reply_parser_control(self->parser, span_slice(text, name.start, name.end), false);
    done = name.end;
  }
  reply_parser_text(self->parser, span_slice(text, done, text.size));
}

static bool has_stopped(const reply_reader *self) {
  return detokenizer_stop_string(self->detokenizer).size > 0;
}

static void take_chat_token(reply_reader *self, int32_t token, bool is_end) {
  span name = tokenizer_control_name(self->vocabulary, token);
  if (!name.size || !is_end) ARRAY_PUSH(&self->unshown, token);
  if (!name.size || (!is_end && tokenizer_bytes(self->vocabulary, token).size)) {
    take_piece(self, detokenizer_push(self->detokenizer, token));
  } else if (!is_end) {
    take_piece(self, detokenizer_finish(self->detokenizer));
    if (!has_stopped(self)) reply_parser_control(self->parser, name, true);
  }
}

// How many of the unshown tokens come before those that spell the events' last `size_bytes`. Those
// are a block's opening marker.
static size_t count_markers(const reply_reader *self, size_t size_bytes) {
  size_t count = self->unshown.count;
  for (size_t spelled = 0; count && spelled < size_bytes;) {
    spelled += tokenizer_bytes(self->vocabulary, self->unshown.items[--count]).size;
  }
  return count;
}

// Sets `token_count` in the events that are new or longer since their text had `old_bytes`.
static void count_event_tokens(reply_reader *self, size_t old_bytes) {
  reply_events *events = &self->events;
  if (events->text.count == old_bytes) return;
  for (size_t i = events->list.count; i > 0; i--) {
    block_event *event = &events->list.items[i - 1];
    if (event->text_end < old_bytes) break;
    if (event->type == EVENT_START && event->text_start >= old_bytes) {
      event->token_count =
          self->shown_tokens + count_markers(self, events->text.count - event->text_start);
    } else if (event->type == EVENT_DELTA && event->text_end > old_bytes) {
      event->token_count = self->shown_tokens + self->unshown.count;
    }
  }
  self->shown_tokens += self->unshown.count;
  self->unshown.count = 0;
}

// A grammar allows the model's end token once the reply is complete, so any text that the token has
// would spoil the reply. It matches a caller's stop token as it does any other.
static bool ends_grammar(const decode_request *request, int32_t token) {
  for (size_t i = 0; i < request->n_stop_token_ids; i++) {
    if (request->stop_token_ids[i] == token) return false;
  }
  return request->reply_format ? request->reply_format->grammar.len : request->constraint != NULL;
}

void reply_reader_take(reply_reader *self, int32_t token, bool is_end) {
  detokenizer_ignore_stops(self->detokenizer, self->token_count++ < self->request->min_tokens);
  bool is_silent = is_end && ends_grammar(self->request, token);
  if (!self->parser) {
    if (!is_silent) take_piece(self, detokenizer_push(self->detokenizer, token));
    return;
  }
  bool was_reasoning = reply_parser_in_reasoning(self->parser);
  size_t old_bytes = self->events.text.count;
  if (!is_silent) take_chat_token(self, token, is_end);
  count_event_tokens(self, old_bytes);
  bool is_reasoning = was_reasoning || reply_parser_in_reasoning(self->parser);
  self->undecided_tokens++;
  if (is_reasoning) self->reasoning_tokens += self->undecided_tokens;
  if (is_reasoning || !reply_parser_is_undecided(self->parser)) self->undecided_tokens = 0;
}

void reply_reader_finish(reply_reader *self, bool is_cut) {
  size_t old_bytes = self->events.text.count;
  take_piece(self, detokenizer_finish(self->detokenizer));
  if (self->parser) reply_parser_finish(self->parser, is_cut);
  count_event_tokens(self, old_bytes);
}

bool reply_reader_has_called(const reply_reader *self) {
  return self->parser && reply_parser_whole_calls(self->parser);
}

bool reply_reader_has_ended(const reply_reader *self) {
  return has_stopped(self) ||
         (reply_reader_has_called(self) && self->request->reply_format->one_tool_call);
}

void reply_reader_forget(reply_reader *self) {
  reply_events *events = &self->events;
  if (!is_call(events->open)) {
    reply_events_clear(events);
    events->open = BLOCK_NONE;
    return;
  }
  size_t start = events->list.count - 1;
  while (events->list.items[start].type != EVENT_START) start--;
  events->list.count -= start;
  memmove(events->list.items, events->list.items + start, events->list.count * sizeof(block_event));
}
