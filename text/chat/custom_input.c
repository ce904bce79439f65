#include "text/chat/custom_input.h"

#include "text/tokenizer/json_fields.h"

enum { ESCAPE_BYTES = sizeof "\\ud83d" - 1 };

void custom_input_reset(custom_input *self) {
  json_scanner_reset(&self->scanner);
  free(self->held.items);
  *self = (custom_input){0};
}

static void release_escapes(custom_input *self, byte_array *out) {
  if (!self->held.count) return;
  char *quoted = format_string("\"%.*s\"", SPAN_FORMAT(span_of(&self->held)));
  json_t *text = json_loads(quoted, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
  append_span(out, text ? span_of_json(text) : SPAN("\uFFFD"));
  json_decref(text);
  free(quoted);
  self->held.count = 0;
}

static bool is_first_surrogate(const byte_array *escape) {
  const char *text = escape->items;
  return escape->count == ESCAPE_BYTES && (text[2] == 'd' || text[2] == 'D') &&
         strchr("89abAB", text[3]);
}

static void add_within(custom_input *self, char byte, byte_array *out) {
  bool in_escape = self->scanner.state != SCAN_STRING || byte == '\\';
  if (!json_scan(&self->scanner, byte)) {  // a malformed escape stays as it is
    append_span(out, span_of(&self->held));
    ARRAY_PUSH(out, byte);
    self->held.count = 0;
    self->scanner.state = SCAN_STRING;
  } else if (in_escape) {
    ARRAY_PUSH(&self->held, byte);
    if (self->scanner.state == SCAN_STRING && !is_first_surrogate(&self->held)) {
      release_escapes(self, out);
    }
  } else {
    release_escapes(self, out);
    if (byte == '"') self->state = INPUT_OVER;
    if (byte != '"') ARRAY_PUSH(out, byte);
  }
}

static void add_ahead(custom_input *self, char byte) {
  span key = SPAN("\"" CUSTOM_PARAMETER "\"");
  ARRAY_PUSH(&self->held, byte);
  json_scanner *scanner = &self->scanner;
  bool was_in_string = json_scan_in_string(scanner);
  // Once the text stops being JSON, nothing in it can open the input.
  if (!json_scan(scanner, byte)) {
    scanner->closers.count = 0;
    scanner->state = SCAN_AFTER_VALUE;
  }
  if (was_in_string || !json_scan_in_string(scanner) || scanner->closers.count != 1) return;
  if (scanner->in_key) {
    self->key_start = self->held.count - 1;
  } else if (self->held.count - self->key_start > key.size &&
             memcmp(self->held.items + self->key_start, key.bytes, key.size) == 0) {
    self->state = INPUT_OPEN;
    self->held.count = 0;
  }
}

void custom_input_add(custom_input *self, span arguments, byte_array *out) {
  for (size_t i = 0; i < arguments.size && self->state != INPUT_OVER; i++) {
    if (self->state == INPUT_OPEN) {
      add_within(self, arguments.bytes[i], out);
    } else {
      add_ahead(self, arguments.bytes[i]);
    }
  }
}

bool custom_input_finish(custom_input *self, byte_array *out) {
  if (self->state != INPUT_AHEAD) return self->state == INPUT_OVER;
  json_t *arguments =
      self->held.count ? json_loadb(self->held.items, self->held.count, 0, NULL) : NULL;
  const json_t *only = json_object_iter_value(json_object_iter(arguments));
  bool is_one_string = json_object_size(arguments) == 1 && json_is_string(only);
  append_span(out, is_one_string ? span_of_json(only) : span_of(&self->held));
  json_decref(arguments);
  return true;
}
