#include "text/json_escape.h"

#include <stdio.h>

static void append_escape(byte_array *out, uint8_t byte) {
  static const char plain[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
  const char *found = memchr(plain, byte, sizeof plain - 1);
  char escape[sizeof "\\u0000"] = {'\\'};
  if (found) {
    escape[1] = letters[found - plain];
  } else {
    snprintf(escape, sizeof escape, "\\u%04x", byte);
  }
  append_span(out, span_of_text(escape));
}

void append_json_escaped(byte_array *out, span text) {
  size_t done = 0;
  for (size_t i = 0; i < text.size; i++) {
    uint8_t byte = text.bytes[i];
    if (byte >= ' ' && byte != '"' && byte != '\\') continue;
    append_span(out, span_slice(text, done, i));
    append_escape(out, byte);
    done = i + 1;
  }
  if (done < text.size) append_span(out, span_slice(text, done, text.size));
}
