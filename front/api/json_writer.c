#include "front/api/json_writer.h"

#include <stdarg.h>
#include <stdio.h>

#include "text/json_escape.h"

void write_escaped(byte_array *out, byte_string text) {
  append_json_escaped(out, span_of_bytes(text));
}

static void write_string(byte_array *out, byte_string text) {
  ARRAY_PUSH(out, '"');
  write_escaped(out, text);
  ARRAY_PUSH(out, '"');
}

static void write_count(byte_array *out, size_t number) {
  char digits[20], *first = digits + sizeof digits;
  do {
    *--first = (char)('0' + number % 10);
  } while (number /= 10);
  ARRAY_APPEND(out, first, digits + sizeof digits - first);
}

static void write_real(byte_array *out, double number) {
  char digits[32];
  ARRAY_APPEND(out, digits, snprintf(digits, sizeof digits, "%.9g", number));
  if (!strpbrk(digits, ".e")) append_span(out, SPAN(".0"));
}

static void write_argument(byte_array *out, char kind, va_list *arguments) {
  if (kind == 's') {
    const char *text = va_arg(*arguments, const char *);
    text ? write_string(out, byte_string_of(text)) : append_span(out, SPAN("null"));
  } else if (kind == 'b') {
    write_string(out, va_arg(*arguments, byte_string));
  } else if (kind == 'r') {
    append_span(out, va_arg(*arguments, span));
  } else if (kind == 'f') {
    write_real(out, va_arg(*arguments, double));
  } else {
    write_count(out, kind == 'u' ? va_arg(*arguments, unsigned) : va_arg(*arguments, size_t));
  }
}

static bool opens_list(const byte_array *out) {
  return !out->count || out->items[out->count - 1] == '[' || out->items[out->count - 1] == '{';
}

void put_json(byte_array *out, const char *pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  for (const char *at = pattern; *at;) {
    size_t size = strcspn(at, "%");
    ARRAY_RESERVE(out, size);
    for (; size--; at++) {
      if (*at != ',' || !opens_list(out))
        out->items[out->count++] = (char)(*at == '\'' ? '"' : *at);
    }
    if (!*at) break;
    write_argument(out, at[1], &arguments);
    at += 2;
  }
  va_end(arguments);
}

void write_ids(byte_array *out, const int32_t *ids, size_t count) {
  ARRAY_PUSH(out, '[');
  for (size_t i = 0; i < count; i++) {
    if (i) ARRAY_PUSH(out, ',');
    write_count(out, (uint32_t)ids[i]);
  }
  ARRAY_PUSH(out, ']');
}
