#include "text/chat/reply_parser.h"

#include "text/chat/call_parser.h"
#include "text/chat/chat_style.h"

// The longest harmony header has a recipient with a tool's name, a channel and a content type.
enum { HEADER_LIMIT_BYTES = 512 };

typedef enum { PART_TEXT, PART_REASONING, PART_HEADER } reply_part;

struct reply_parser {
  const reasoning_format *reasoning;  // may be NULL
  reply_options options;
  reply_events *out;
  call_parser calls;

  byte_array unread;
  ARRAY(uint8_t) origins;  // for each of those bytes

  reply_part part;
  bool part_has_begun;  // the current part has more than white space
  bool has_text;        // the reply has answer text
  bool has_reasoned;    // in the reply, or at the prompt's end
  size_t newlines_to_drop;
  byte_array held_space;
};

static bool has_headers(const reply_parser *self) {
  return self->reasoning && self->reasoning->has_headers;
}

// Whether text is passed on unchanged. A grammar for the text allows none after a call.
static bool is_verbatim(const reply_parser *self) {
  return self->options.verbatim_text && self->part == PART_TEXT && !self->calls.whole_calls;
}

static void enter_part(reply_parser *self, reply_part part) {
  self->part = part;
  self->part_has_begun = false;
  self->has_reasoned |= part == PART_REASONING;
  self->newlines_to_drop = is_verbatim(self) ? 0 : SIZE_MAX;
  self->held_space.count = 0;
}

reply_parser *reply_parser_create(const chat_style *style, const reply_options *options,
                                  reply_events *out) {
  reply_parser *self = NEW(reply_parser);
  *self = (reply_parser){style->reasoning, *options, .out = out};
  call_parser_init(&self->calls, style->calls, &self->options, out);
  if (options->continues) {
    bool reasons = options->continues == BLOCK_REASONING && self->reasoning;
    self->part = reasons ? PART_REASONING : PART_TEXT;
    self->part_has_begun = true;
    self->has_text = !reasons;
    return self;
  }
  reasoning_state state = reasoning_after(style, options->prompt, options->prompt_count);
  self->has_reasoned = state == REASONING_CLOSED;
  if (state == REASONING_OPEN) enter_part(self, PART_REASONING);
  if (has_headers(self)) self->part = PART_HEADER;
  return self;
}

void reply_parser_destroy(reply_parser *self) {
  if (!self) return;
  call_parser_deinit(&self->calls);
  free(self->unread.items);
  free(self->origins.items);
  free(self->held_space.items);
  free(self);
}

// ---- Text and reasoning

static void release_held(reply_parser *self) {
  if (!self->held_space.count) return;
  block_type block = self->part == PART_TEXT ? BLOCK_TEXT : BLOCK_REASONING;
  if (self->out->open != block) start_block(self->out, block, SPAN(""));
  add_delta(self->out, span_of(&self->held_space));
  self->held_space.count = 0;
  self->part_has_begun = true;
  self->has_text |= block == BLOCK_TEXT;
}

// Sends the bytes that were added to `held_space` from `start` on. It keeps back those that a later
// marker would drop: trailing newlines, or white space if the part has nothing else yet.
static void write_from(reply_parser *self, size_t start) {
  byte_array *held = &self->held_space;
  size_t first = start, end = held->count;
  while (first < end && self->newlines_to_drop && held->items[first] == '\n') {
    first++;
    self->newlines_to_drop--;
  }
  if (first < end) self->newlines_to_drop = 0;
  if (first > start) memmove(held->items + start, held->items + first, end - first);
  held->count = end -= first - start;

  size_t sure = end;
  while (sure > start && !is_verbatim(self) && is_white(held->items[sure - 1])) sure--;
  if (sure == start && !self->part_has_begun) return;
  for (sure = end; sure > start && !is_verbatim(self) && held->items[sure - 1] == '\n';) sure--;
  if (sure == start) return;
  held->count = sure;
  release_held(self);
  memset(held->items, '\n', end - sure);
  held->count = end - sure;
}

static void write_text(reply_parser *self, span text) {
  size_t start = self->held_space.count;
  append_span(&self->held_space, text);
  write_from(self, start);
}

// ---- Markers

static match_result take_marker(reply_parser *self, reply_cursor *cursor, const char *phrase,
                                reply_part next) {
  if (!phrase) return NO_MATCH;
  span marker = span_of_text(phrase);
  match_result result = advance_to(cursor, after_phrase(*cursor, trimmed(marker)));
  if (result != MATCH) return result;
  end_block(self->out);
  enter_part(self, next);
  if (is_verbatim(self)) self->newlines_to_drop = marker.size - trimmed(marker).size;
  return MATCH;
}

static match_result take_reasoning_marker(reply_parser *self, reply_cursor *cursor) {
  const reasoning_format *format = self->reasoning;
  bool in_reasoning = self->part == PART_REASONING, may_open, may_close;
  // Models sometimes repeat an opening or closing marker that the prompt already ends with.
  if (in_reasoning) {
    may_open = !self->part_has_begun;
    may_close = true;
  } else {
    may_open = is_verbatim(self) ? !self->has_reasoned : !self->has_text;
    may_close = !self->has_text && !is_verbatim(self);
  }
  match_result result = may_close ? take_marker(self, cursor, format->close, PART_TEXT) : NO_MATCH;
  if (result == NO_MATCH && (may_open || (format->opens_after_text && !in_reasoning))) {
    result = take_marker(self, cursor, format->open, PART_REASONING);
  }
  if (result != NO_MATCH || !may_open) return result;
  return take_marker(self, cursor, format->short_open, PART_REASONING);
}

static match_result take_any_marker(reply_parser *self, reply_cursor *cursor) {
  if (has_headers(self)) {
    match_result result = take_marker(self, cursor, self->reasoning->part_end, PART_HEADER);
    if (result != NO_MATCH) return result;
    return take_marker(self, cursor, self->reasoning->header_start, PART_HEADER);
  }
  if (is_verbatim(self) && self->has_text) return NO_MATCH;
  match_result result = self->reasoning ? take_reasoning_marker(self, cursor) : NO_MATCH;
  if (result != NO_MATCH) return result;
  call_place place = self->part == PART_REASONING ? IN_REASONING
                     : self->has_text             ? IN_TEXT
                                                  : AT_START_OF_TEXT;
  return call_parser_open(&self->calls, cursor, place);
}

static bool may_start_marker(char byte) {
  return byte == '<' || byte == '[' || byte == '{';
}

// Each of the `read_` functions returns false if it needs more text.
static bool read_text(reply_parser *self, reply_cursor *cursor) {
  if (cursor->at == cursor->size) return false;
  if (may_start_marker(cursor->bytes[cursor->at])) {
    match_result result = take_any_marker(self, cursor);
    if (result != NO_MATCH) return result == MATCH;
  }
  size_t from = cursor->at++, start = self->held_space.count;
  while (cursor->at < cursor->size && !may_start_marker(cursor->bytes[cursor->at])) cursor->at++;
  append_visible(&self->held_space, cursor, from, cursor->at);
  write_from(self, start);
  return true;
}

static bool read_calls(reply_parser *self, reply_cursor *cursor, bool is_cut) {
  span no_call = call_parser_read(&self->calls, cursor, is_cut);
  if (self->calls.state != CALL_NONE) return false;
  // If no call started after all, the white space before the marker is still held.
  if (self->calls.has_started) enter_part(self, PART_TEXT);
  self->calls.has_started = false;
  write_text(self, no_call);
  return true;
}

// ---- Harmony's headers

static void follow_header(reply_parser *self, const reply_cursor *cursor, size_t end) {
  static const char recipient[] = "to=functions.";
  span header = {cursor->bytes + cursor->at, end - cursor->at};
  const char *addressed = span_find(header, recipient);
  enter_part(self, !addressed && span_find(header, "analysis") ? PART_REASONING : PART_TEXT);
  if (!addressed || !self->calls.format) return;
  reply_cursor name = *cursor;
  name.at = addressed + strlen(recipient) - cursor->bytes;
  const reply_tool *tool = expect_tool(&self->calls, &name);
  if (tool) call_parser_start(&self->calls, tool);
}

static bool read_header(reply_parser *self, reply_cursor *cursor, bool is_cut) {
  reply_cursor start = *cursor;
  skip_space(&start);
  match_result result =
      either(either(after_phrase(start, SPAN("<|")), after_phrase(start, SPAN("to="))),
             after_phrase(start, SPAN("assistant")))
          .match;
  reply_cursor look = start;
  for (; result == MATCH && look.at < look.size; look.at++) {
    reply_cursor after = after_phrase(look, span_of_text(self->reasoning->header_end));
    if (after.match == MATCH) {
      follow_header(self, cursor, look.at);
      cursor->at = after.at;
      return true;
    }
    if (after.match == MAY_MATCH) return false;
    if (look.at - start.at == HEADER_LIMIT_BYTES) result = NO_MATCH;
  }
  if (result != NO_MATCH && !cursor->is_final) return false;
  // There is no complete header. One that was cut off is dropped, and anything else is text.
  if (result == MATCH && is_cut) cursor->at = cursor->size;
  enter_part(self, PART_TEXT);
  return true;
}

// ---- The reply

static bool is_over(const reply_parser *self) {
  return self->options.one_call && self->calls.whole_calls;
}

static void read_unread(reply_parser *self, bool is_final, bool is_cut) {
  ARRAY_RESERVE(&self->unread, 1);
  ARRAY_RESERVE(&self->origins, 1);
  reply_cursor cursor = {self->unread.items, self->origins.items, .size = self->unread.count,
                         .is_final = is_final};
  bool goes_on = true;
  while (goes_on && !is_over(self)) {
    goes_on = self->calls.state != CALL_NONE ? read_calls(self, &cursor, is_cut)
              : self->part == PART_HEADER    ? read_header(self, &cursor, is_cut)
                                             : read_text(self, &cursor);
  }
  size_t left = is_over(self) ? 0 : cursor.size - cursor.at;
  memmove(self->unread.items, cursor.bytes + cursor.at, left);
  memmove(self->origins.items, cursor.origins + cursor.at, left);
  self->unread.count = self->origins.count = left;
}

static void add(reply_parser *self, span text, byte_origin origin) {
  if (!text.size) return;
  append_span(&self->unread, text);
  ARRAY_RESERVE(&self->origins, text.size);
  memset(self->origins.items + self->origins.count, origin, text.size);
  self->origins.count += text.size;
  read_unread(self, false, false);
}

void reply_parser_text(reply_parser *self, span text) {
  add(self, text, FROM_TEXT);
}

void reply_parser_control(reply_parser *self, span name, bool is_special) {
  add(self, name, is_special ? FROM_SPECIAL : FROM_CONTROL);
}

void reply_parser_finish(reply_parser *self, bool is_cut) {
  read_unread(self, true, is_cut);
  if (self->part_has_begun || !self->calls.whole_calls) release_held(self);
  end_block(self->out);
}

bool reply_parser_in_reasoning(const reply_parser *self) {
  return self->part == PART_REASONING && self->calls.state == CALL_NONE;
}

bool reply_parser_is_undecided(const reply_parser *self) {
  return self->unread.count > 0;
}

size_t reply_parser_whole_calls(const reply_parser *self) {
  return self->calls.whole_calls;
}
