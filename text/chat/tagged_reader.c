#include "text/chat/tagged_reader.h"

#include <ctype.h>

#include "text/json_escape.h"

enum { KEY_LIMIT_BYTES = 1024 };

void tagged_reader_deinit(tagged_reader *self) {
  json_reader_reset(&self->json);
  json_decref(self->signature);
  json_decref(self->seen_keys);
  free(self->held.items);
}

void tagged_reader_start(tagged_reader *self, span signature) {
  tagged_reader_deinit(self);
  *self = (tagged_reader){self->format, self->constrained,
                          .signature = json_loadb(signature.bytes, signature.size, 0, NULL),
                          .seen_keys = json_object()};
}

// ---- Tags

// Looks for `before_key KEY after_key`.
static reply_cursor after_key_tag(const tagged_reader *self, reply_cursor look, span *key,
                                  value_types *types) {
  const tool_call_format *format = self->format;
  expect(&look, format->before_key);
  for (size_t start = look.at; look.match == MATCH; look.at++) {
    *key = (span){look.bytes + start, look.at - start};
    reply_cursor end = after_phrase(look, span_of_text(format->after_key));
    *types = TYPE_STRING;
    if (end.match == NO_MATCH && format->after_json_key) {
      end = after_phrase(look, span_of_text(format->after_json_key));
      *types = ANY_TYPE & ~TYPE_STRING;
    }
    if (end.match == MATCH && !format->after_json_key) {
      *types = parameter_types(self->signature, *key);
    }
    if (end.match != NO_MATCH || look.at == look.size || key->size == KEY_LIMIT_BYTES) return end;
  }
  return look;
}

static reply_cursor after_last_space(reply_cursor look) {
  skip_space(&look);
  expect_end(&look);
  return look;
}

// Models sometimes leave out a value's closing tag. The value then ends at the call's closing tags
// if the reply ends there, or before a line that opens a parameter of the tool that has not come
// yet. This is not used under a grammar, which enforces the tag.
static reply_cursor unclosed_value_end(const tagged_reader *self, reply_cursor look) {
  bool at_line = look.bytes[look.at] == '\n';
  look.at += at_line;
  span key = SPAN("");
  value_types types;
  match_result next = at_line ? after_key_tag(self, look, &key, &types).match : NO_MATCH;
  if (next == MATCH && (!json_object_getn(self->signature, key.bytes, key.size) ||
                        json_object_getn(self->seen_keys, key.bytes, key.size))) {
    next = NO_MATCH;
  }
  span last_tags = span_of_text(self->format->after_arguments);
  look.match = next != NO_MATCH ? next : after_last_space(after_phrase(look, last_tags)).match;
  return look;
}

static match_result take_value_end(const tagged_reader *self, reply_cursor *cursor) {
  char byte = cursor->bytes[cursor->at];
  if (byte != '\n' && byte != '<') return NO_MATCH;
  const tool_call_format *format = self->format;
  reply_cursor look = after_phrase(*cursor, span_of_text(format->after_value));
  skip_space(&look);
  look.match = either(either(after_phrase(look, span_of_text(format->before_key)),
                             after_phrase(look, first_line(format->after_arguments))),
                      after_last_space(look))
                   .match;
  if (look.match == NO_MATCH && !self->constrained) look = unclosed_value_end(self, *cursor);
  return advance_to(cursor, look);
}

// ---- Values

// Turns Python's True, False and None into JSON.
static span without_python(span text) {
  for (size_t i = 0; i < COUNT_OF(python_words); i++) {
    const python_word *word = &python_words[i];
    if (spans_equal(text, span_of_text(word->python))) return span_of_text(word->json);
  }
  return text;
}

// The types, other than a string, of a value that starts with this byte.
static value_types types_starting(char byte) {
  if (byte == '{' || byte == '[') return byte == '{' ? TYPE_OBJECT : TYPE_ARRAY;
  if (byte == '-' || isdigit((uint8_t)byte)) return TYPE_INTEGER | TYPE_FRACTION;
  int letter = tolower((uint8_t)byte);
  return letter == 'n' ? TYPE_NULL : letter == 't' || letter == 'f' ? TYPE_BOOLEAN : 0;
}

static bool is_surely_string(const tagged_reader *self) {
  if (!(self->types & TYPE_STRING)) return false;
  const byte_array *held = &self->held;
  value_types others = self->types & types_starting(held->items[0]);
  if (others & (TYPE_NULL | TYPE_BOOLEAN)) return held->count > strlen("false");
  if (others & TYPE_INTEGER) return !strchr("0123456789+-.eE", held->items[held->count - 1]);
  return !others;
}

static void start_string(tagged_reader *self, byte_array *out) {
  ARRAY_PUSH(out, '"');
  append_json_escaped(out, span_of(&self->held));
  self->state = TAGGED_STRING;
}

// Writes the held value if it parses as a type other than a string, and returns whether it did.
static bool write_typed(const tagged_reader *self, byte_array *out) {
  if (!self->held.count) return false;
  bool may_be_string = self->types & TYPE_STRING;
  span json = without_python(may_be_string ? span_of(&self->held) : trimmed(span_of(&self->held)));
  if (!is_json(json)) return false;
  bool is_fraction = isdigit((uint8_t)json.bytes[json.size - 1]) &&
                     (span_find(json, ".") || span_find(json, "e") || span_find(json, "E"));
  if (may_be_string && is_fraction && !(self->types & TYPE_FRACTION)) return false;
  append_span(out, json);
  return true;
}

static match_result step_value(tagged_reader *self, reply_cursor *cursor, byte_array *out) {
  if (cursor->at == cursor->size) return MAY_MATCH;
  match_result end = take_value_end(self, cursor);
  if (end == MATCH) {
    if (self->state == TAGGED_UNDECIDED && !write_typed(self, out)) start_string(self, out);
    if (self->state == TAGGED_STRING) ARRAY_PUSH(out, '"');
    self->state = TAGGED_KEY;
  }
  if (end != NO_MATCH) return end;

  span next = {cursor->bytes + cursor->at, 1};
  if (self->state == TAGGED_STRING) {
    append_json_escaped(out, next);
  } else if (self->held.count || self->types & TYPE_STRING) {
    append_span(&self->held, next);
    if (is_surely_string(self)) start_string(self, out);
  } else if (*next.bytes == '{' || *next.bytes == '[') {
    self->state = TAGGED_JSON;
    return MATCH;
  } else if (!is_white(*next.bytes)) {
    append_span(&self->held, next);
  }
  cursor->at++;
  return MATCH;
}

// ---- The arguments

static match_result step_key(tagged_reader *self, reply_cursor *cursor, byte_array *out) {
  span key = SPAN("");
  match_result result = advance_to(cursor, after_key_tag(self, *cursor, &key, &self->types));
  if (result != MATCH) return result;
  append_span(out, json_object_size(self->seen_keys) ? SPAN(", \"") : SPAN("{\""));
  append_json_escaped(out, key);
  append_span(out, SPAN("\": "));
  json_object_setn_new_nocheck(self->seen_keys, key.bytes, key.size, json_null());
  json_reader_reset(&self->json);
  self->held.count = 0;
  self->state = TAGGED_UNDECIDED;
  return MATCH;
}

static match_result step(tagged_reader *self, reply_cursor *cursor, byte_array *out) {
  if (self->state == TAGGED_UNDECIDED || self->state == TAGGED_STRING) {
    return step_value(self, cursor, out);
  }
  if (self->state == TAGGED_JSON) {
    match_result result = read_json(&self->json, cursor, out);
    if (result == MATCH) self->state = TAGGED_AFTER_JSON;
    return result;
  }
  drop_space(cursor);
  if (self->state == TAGGED_KEY) return step_key(self, cursor, out);
  reply_cursor look = *cursor;
  take_optional(&look, span_of_text(self->format->after_value));
  if (look.match == MATCH) self->state = TAGGED_KEY;
  return advance_to(cursor, look);
}

match_result read_tagged(tagged_reader *self, reply_cursor *cursor, bool may_end, byte_array *out) {
  match_result result = MATCH;
  while (result == MATCH) result = step(self, cursor, out);
  if (result == NO_MATCH && self->state == TAGGED_KEY) {
    result = may_end && cursor->at == cursor->size
                 ? MATCH
                 : after_phrase(*cursor, first_line(self->format->after_arguments)).match;
  }
  if (result == MATCH) append_span(out, json_object_size(self->seen_keys) ? SPAN("}") : SPAN("{}"));
  // A value that the reply's end cuts short is sent as far as it goes.
  if (cursor->is_final && self->state == TAGGED_UNDECIDED) start_string(self, out);
  return result;
}
