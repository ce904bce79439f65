#include "text/chat/reply_parser.h"

#include "base/numbers.h"
#include "text/chat/chat_style.h"
#include "text/chat/marked_text.h"
#include "text/tokenizer/json_fields.h"

struct reply_parser {
  const chat_style *style;
  reply_parts *out;
  json_t *tools;  // an object, keyed by name
  reply_part part;
  byte_array unsorted;  // may be the start of a marker
  byte_array header, call;
  size_t held_newlines;
  bool trims_newlines;  // no text has followed the last marker
  bool has_content;
  bool has_seen_control;
};

void reply_parts_clear(reply_parts *parts) {
  for (size_t i = 0; i < parts->calls.count; i++) {
    free(parts->calls.items[i].name);
    free(parts->calls.items[i].arguments);
  }
  parts->content.count = parts->reasoning.count = parts->calls.count = 0;
}

void reply_parts_deinit(reply_parts *parts) {
  reply_parts_clear(parts);
  free(parts->content.items);
  free(parts->reasoning.items);
  free(parts->calls.items);
}

reply_parser *reply_parser_create(const chat_style *style, const int32_t *prompt, size_t count,
                                  reply_parts *out) {
  reply_parser *self = NEW(reply_parser);
  *self = (reply_parser){.style = style, .out = out, .tools = json_object()};
  if (style->reasoning && style->reasoning->has_headers) self->part = PART_HEADER;
  if (reasoning_after(style, prompt, count) == REASONING_OPEN) self->part = PART_REASONING;
  ARRAY_RESERVE(&self->unsorted, 1);
  ARRAY_RESERVE(&self->header, 1);
  ARRAY_RESERVE(&self->call, 1);
  return self;
}

void reply_parser_destroy(reply_parser *self) {
  if (!self) return;
  json_decref(self->tools);
  free(self->unsorted.items);
  free(self->header.items);
  free(self->call.items);
  free(self);
}

void reply_parser_allow_tool(reply_parser *self, span name) {
  if (self->style->calls) json_object_setn_new(self->tools, name.bytes, name.size, json_null());
}

// ---- Text, to the part that it is in

static void release_newlines(reply_parser *self, byte_array *to) {
  for (; self->held_newlines; self->held_newlines--) ARRAY_PUSH(to, '\n');
}

static byte_array *visible_part(const reply_parser *self) {
  return self->part == PART_CONTENT ? &self->out->content : &self->out->reasoning;
}

static bool starts_bare_call(const reply_parser *self, char byte) {
  return byte == '{' && self->part == PART_CONTENT && !self->has_content &&
         json_object_size(self->tools) && self->style->calls->is_bare;
}

static void add_byte(reply_parser *self, char byte) {
  if (starts_bare_call(self, byte)) self->part = PART_CALL;
  if (self->part == PART_CALL || self->part == PART_HEADER) {
    ARRAY_PUSH(self->part == PART_CALL ? &self->call : &self->header, byte);
  } else if (byte == '\n') {
    self->held_newlines += !self->trims_newlines;
  } else {
    release_newlines(self, visible_part(self));
    ARRAY_PUSH(visible_part(self), byte);
    self->trims_newlines = false;
    self->has_content |= self->part == PART_CONTENT;
  }
}

static void add_text(reply_parser *self, span text) {
  for (size_t i = 0; i < text.size; i++) add_byte(self, text.bytes[i]);
}

// ---- Calls

static bool are_valid(const reply_parser *self, const json_t *calls) {
  for (size_t i = 0; i < json_array_size(calls); i++) {
    const json_t *call = json_array_get(calls, i);
    span name = text_field(call, "name");
    if (!json_object_getn(self->tools, name.bytes, name.size)) return false;
    if (!json_is_object(json_object_get(call, "arguments"))) return false;
  }
  return json_array_size(calls) > 0;
}

static void give_back_as_content(reply_parser *self, span text) {
  if (self->has_content) release_newlines(self, &self->out->content);
  for (const char *quote; (quote = span_find(text, GEMMA_QUOTE));) {
    size_t size = quote - text.bytes;
    append_span(&self->out->content, span_slice(text, 0, size));
    ARRAY_PUSH(&self->out->content, '"');
    text = span_slice(text, size + strlen(GEMMA_QUOTE), text.size);
  }
  append_span(&self->out->content, text);
  self->has_content = true;
}

static void end_call(reply_parser *self) {
  json_t *calls = self->style->calls->read(span_of(&self->header), span_of(&self->call));
  bool valid = are_valid(self, calls);
  if (!valid) give_back_as_content(self, span_of(&self->call));
  for (size_t i = 0; valid && i < json_array_size(calls); i++) {
    const json_t *call = json_array_get(calls, i);
    span name = text_field(call, "name");
    ARRAY_PUSH(&self->out->calls, (tool_call){duplicate(name.bytes, name.size),
                                              json_dumps(json_object_get(call, "arguments"), 0)});
  }
  json_decref(calls);
  self->call.count = 0;
}

// ---- Markers

static reply_part part_after_header(const reply_parser *self) {
  span header = span_of(&self->header);
  if (span_find(header, "to=functions.") && json_object_size(self->tools)) return PART_CALL;
  return span_find(header, "analysis") ? PART_REASONING : PART_CONTENT;
}

static bool applies(const reply_parser *self, const reply_turn *turn) {
  return turn->from == self->part && (turn->to != PART_CALL || json_object_size(self->tools));
}

static void take_turn(reply_parser *self, const reply_turn *turn) {
  if (self->part == PART_CALL) end_call(self);
  self->part = self->part == PART_HEADER ? part_after_header(self) : turn->to;
  if (self->part == PART_HEADER) self->header.count = 0;
  if (self->part != PART_CALL) self->held_newlines = 0;
  self->trims_newlines = true;
}

// The turn whose marker `text` starts with, or else is the start of.
static const reply_turn *turn_at(const reply_parser *self, span text) {
  for (size_t i = 0; i < self->style->turn_count; i++) {
    const reply_turn *turn = &self->style->turns[i];
    if (self->style->turns_on_text[i] && applies(self, turn) &&
        memcmp(text.bytes, turn->marker, MIN(text.size, strlen(turn->marker))) == 0) {
      return turn;
    }
  }
  return NULL;
}

void reply_parser_text(reply_parser *self, span text) {
  append_span(&self->unsorted, text);
  span rest = span_of(&self->unsorted);
  while (rest.size) {
    const reply_turn *turn = turn_at(self, rest);
    size_t used = turn ? strlen(turn->marker) : 1;
    if (used > rest.size) break;
    if (turn) {
      take_turn(self, turn);
    } else {
      add_byte(self, *rest.bytes);
    }
    rest = span_slice(rest, used, rest.size);
  }
  memmove(self->unsorted.items, rest.bytes, rest.size);
  self->unsorted.count = rest.size;
}

static void flush(reply_parser *self) {
  add_text(self, span_of(&self->unsorted));
  self->unsorted.count = 0;
}

void reply_parser_control(reply_parser *self, span name) {
  flush(self);
  for (size_t i = 0; i < self->style->turn_count; i++) {
    const reply_turn *turn = &self->style->turns[i];
    if (!applies(self, turn) || !spans_equal(name, span_of_text(turn->marker))) continue;
    take_turn(self, turn);
    self->has_seen_control = true;
    return;
  }
  if (self->part == PART_HEADER) add_byte(self, ' ');
  if (spans_equal(name, SPAN(GEMMA_QUOTE)))
    add_text(self, self->part == PART_CALL ? name : SPAN("\""));
}

void reply_parser_finish(reply_parser *self) {
  flush(self);
  if (self->part == PART_CALL) {
    end_call(self);
  } else if (self->part != PART_HEADER) {
    release_newlines(self, visible_part(self));
  } else if (self->header.count && !self->has_seen_control && *self->header.items != ' ') {
    append_span(&self->out->content, span_of(&self->header));  // the model wrote no header
  }
}
