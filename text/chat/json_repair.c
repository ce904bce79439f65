#include "text/chat/json_repair.h"

#include "base/json_input.h"
#include "text/chat/json_scanner.h"
#include "text/json_escape.h"
#include "text/tokenizer/json_fields.h"

typedef struct {
  json_scanner scanner;
  byte_array out;
  size_t scalar_start;  // in `out`
  size_t closable;      // the longest prefix of `out` that needs only closing brackets
} repair;

static json_t *parse(span text) {
  json_t *value = NULL;
  return json_parse_input(text.bytes, text.size, &value).code == STATUS_OK ? value : NULL;
}

static void end_scalar(repair *self, bool is_key) {
  span scalar = span_slice(span_of(&self->out), self->scalar_start, self->out.count);
  json_t *value =
      json_loadb(scalar.bytes, scalar.size, JSON_DECODE_ANY | (is_key ? 0 : JSON_ALLOW_NUL), NULL);
  if (!value) {
    size_t quotes = *scalar.bytes == '"';
    byte_array quoted = {0};
    append_json_escaped(&quoted, span_slice(scalar, quotes, scalar.size - quotes));
    self->out.count = self->scalar_start;
    ARRAY_PUSH(&self->out, '"');
    append_span(&self->out, span_of(&quoted));
    ARRAY_PUSH(&self->out, '"');
    free(quoted.items);
  }
  json_decref(value);
  if (!is_key) self->closable = self->out.count;
}

static bool in_number(scan_state state) {
  return state >= SCAN_MINUS && state < SCAN_STRING;
}

static bool add_byte(repair *self, char byte) {
  json_scanner *scanner = &self->scanner;
  scan_state before = scanner->state;
  if (before == SCAN_STRING && (uint8_t)byte < ' ') {
    append_json_escaped(&self->out, (span){&byte, 1});
    return true;
  }
  size_t depth = scanner->closers.count;
  bool fits = json_scan(scanner, byte);
  if (in_number(before) && !in_number(scanner->state)) end_scalar(self, false);
  if (!fits) return false;
  if (before < SCAN_WORD) self->scalar_start = self->out.count;
  ARRAY_PUSH(&self->out, byte);
  if (before >= SCAN_STRING && !json_scan_in_string(scanner)) end_scalar(self, scanner->in_key);
  if (scanner->state == SCAN_AFTER_VALUE || scanner->closers.count != depth) {
    self->closable = self->out.count;
  }
  return true;
}

static json_t *parse_repaired(span text) {
  repair self = {0};
  size_t escape_start = 0;
  for (size_t at = 0; at < text.size; at++) {
    if (self.scanner.state == SCAN_STRING) escape_start = self.out.count;
    if (!add_byte(&self, text.bytes[at])) break;
  }
  if (self.scanner.state > SCAN_STRING) {
    self.out.count = escape_start;
    self.scanner.state = SCAN_STRING;
  }
  add_byte(&self, json_scan_in_string(&self.scanner) ? '"' : ' ');
  self.out.count = self.closable;
  const byte_array *closers = &self.scanner.closers;
  for (size_t i = closers->count; i > 0; i--) ARRAY_PUSH(&self.out, closers->items[i - 1]);
  json_t *value = parse(span_of(&self.out));
  json_scanner_reset(&self.scanner);
  free(self.out.items);
  return value;
}

static json_t *parse_or_repair(span text) {
  json_t *value = parse(text);
  return value ? value : parse_repaired(text);
}

json_t *repair_arguments(span text) {
  json_t *value = parse_or_repair(text);
  if (json_is_string(value)) {  // some clients encode them twice
    json_t *quoted = value;
    value = parse_or_repair(span_of_json(quoted));
    json_decref(quoted);
  }
  if (json_is_object(value)) return value;
  json_decref(value);
  return json_object();
}
