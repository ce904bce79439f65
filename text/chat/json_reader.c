#include "text/chat/json_reader.h"

#include "text/chat/marked_text.h"
#include "text/json_escape.h"

void json_reader_reset(json_reader *self) {
  json_scanner_reset(&self->scanner);
  *self = (json_reader){.is_gemma = self->is_gemma};
}

// Writes `json` as far as the scanner accepts it, and returns whether it accepted all.
static bool put(json_reader *self, span json, byte_array *out) {
  for (size_t i = 0; i < json.size; i++) {
    if (!json_scan(&self->scanner, json.bytes[i])) return false;
    ARRAY_PUSH(out, json.bytes[i]);
  }
  return true;
}

static match_result take_escaped(reply_cursor *cursor, byte_array *out) {
  append_json_escaped(out, (span){cursor->bytes + cursor->at++, 1});
  return MATCH;
}

static match_result step_json(json_reader *self, reply_cursor *cursor, byte_array *out) {
  span next = {cursor->bytes + cursor->at, 1};
  if (self->scanner.state == SCAN_STRING && (uint8_t)*next.bytes < ' ') {
    return take_escaped(cursor, out);
  }
  if (!put(self, next, out)) return NO_MATCH;
  cursor->at++;
  return MATCH;
}

// If `look` matched, consumes the text up to it and writes `json` in its place.
static match_result translate(json_reader *self, reply_cursor *cursor, reply_cursor look, span json,
                              byte_array *out) {
  if (look.match == MATCH && !put(self, json, out)) return NO_MATCH;
  return advance_to(cursor, look);
}

// Gemma's strings have no escapes, so a quote closes one only where a string can end.
static match_result step_gemma_string(json_reader *self, reply_cursor *cursor, byte_array *out) {
  reply_cursor look = after_phrase(*cursor, span_of_text(self->closing_quote));
  skip_space(&look);
  reply_cursor delimiter = look, end = look;
  expect_one_of(&delimiter, self->scanner.in_key ? ":" : ",]}");
  expect_end(&end);
  look.match = either(delimiter, end).match;
  if (look.match == NO_MATCH) return take_escaped(cursor, out);
  if (look.match == MATCH) self->closing_quote = NULL;
  return translate(self, cursor, look, SPAN("\""), out);
}

static match_result step_bare_key(json_reader *self, reply_cursor *cursor, byte_array *out) {
  if (cursor->origins[cursor->at] != FROM_TEXT) return NO_MATCH;
  reply_cursor look = *cursor;
  skip_space(&look);
  expect(&look, ":");
  if (look.match == NO_MATCH) return take_escaped(cursor, out);
  self->in_bare_key = look.match != MATCH;
  return translate(self, cursor, look, SPAN("\": "), out);
}

static match_result step_gemma(json_reader *self, reply_cursor *cursor, byte_array *out) {
  if (self->closing_quote) return step_gemma_string(self, cursor, out);
  if (self->in_bare_key) return step_bare_key(self, cursor, out);
  if (json_scan_in_string(&self->scanner)) return step_json(self, cursor, out);

  char byte = cursor->bytes[cursor->at];
  reply_cursor look = after_phrase(*cursor, SPAN(GEMMA_QUOTE));
  if (look.match == MATCH) {
    // Where a token opens the string, the same characters as text do not close it.
    bool needs_token = cursor->origins[cursor->at] != FROM_TEXT;
    self->closing_quote = needs_token ? MARK GEMMA_QUOTE : GEMMA_QUOTE;
  }
  if (look.match != NO_MATCH) return translate(self, cursor, look, SPAN("\""), out);

  bool at_key = self->scanner.state == SCAN_KEY || self->scanner.state == SCAN_FIRST_KEY;
  if (at_key && !is_white(byte) && byte != '}' && byte != '"') {
    self->in_bare_key = true;
    return translate(self, cursor, *cursor, SPAN("\""), out);
  }
  look = after_phrase(*cursor, SPAN("None"));  // as its template writes null
  if (look.match != NO_MATCH) return translate(self, cursor, look, SPAN("null"), out);
  match_result result = step_json(self, cursor, out);
  if (result == MATCH && (byte == ',' || byte == ':')) ARRAY_PUSH(out, ' ');
  return result;
}

match_result read_json(json_reader *self, reply_cursor *cursor, byte_array *out) {
  match_result step = MATCH;
  while (step == MATCH && cursor->at < cursor->size && !json_scan_is_whole(&self->scanner)) {
    step = (self->is_gemma ? step_gemma : step_json)(self, cursor, out);
  }
  if (json_scan_is_whole(&self->scanner)) return MATCH;
  return step == NO_MATCH ? NO_MATCH : MAY_MATCH;
}
