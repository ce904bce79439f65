#include "base/json.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "base/byte_order_mark.h"
#include "base/memory.h"

typedef ARRAY(char) text_buffer;

static bool in_word(char letter) {
  return isalnum((unsigned char)letter) || letter == '-' || letter == '+' || letter == '.';
}

// The end of the string, the bare word or the one other character that starts at `at`.
static const char *token_end(const char *at, const char *end) {
  if (*at == '"') {
    for (at++; at < end && *at != '"'; at++) at += *at == '\\' && at + 1 < end;
    return at + (at < end);
  }
  if (!in_word(*at)) return at + 1;
  while (at < end && in_word(*at)) at++;
  return at;
}

static bool is_word(const char *token, size_t length, const char *word) {
  return length == strlen(word) && !memcmp(token, word, length);
}

static bool is_non_finite(const char *token, size_t length) {
  return is_word(token, length, "NaN") || is_word(token, length, "Infinity") ||
         is_word(token, length, "-Infinity");
}

static bool is_huge_integer(const char *token, size_t length) {
  if (length < strlen("9223372036854775808") || *token == '"') return false;
  char *digits = duplicate(token, length);
  char *rest;
  errno = 0;
  (void)strtoll(digits, &rest, 10);
  bool huge = errno == ERANGE && !*rest;
  free(digits);
  return huge;
}

// Copies the text, rewriting the numbers that jansson refuses. Returns a rough count of its values.
static size_t respell(const char *text, const char *end, bool takes_non_finite, text_buffer *out) {
  size_t values = 0;
  const char *copied = text;
  for (const char *at = text, *next; at < end; at = next) {
    next = token_end(at, end);
    values += *at == ',' || *at == '{' || *at == '[';
    bool quote = takes_non_finite && is_non_finite(at, next - at);
    if (!quote && !is_huge_integer(at, next - at)) continue;
    ARRAY_APPEND(out, copied, at - copied);
    if (quote) ARRAY_PUSH(out, '"');
    ARRAY_APPEND(out, at, next - at);
    ARRAY_APPEND(out, quote ? "\" " : ".0", 2);
    copied = next;
  }
  ARRAY_APPEND(out, copied, end - copied);
  return values;
}

json_t *json_load_wide(const char *text, size_t size_bytes, size_t flags, json_error_t *error) {
  json_t *value = json_loadb(text, size_bytes, flags, error);
  if (value || json_error_code(error) != json_error_numeric_overflow) return value;
  text_buffer plain = {0};
  respell(text, text + size_bytes, false, &plain);
  value = json_loadb(plain.items, plain.count, flags, error);
  free(plain.items);
  return value;
}

static status parse(const text_buffer *text, json_t **out) {
  json_error_t error;
  json_t *value = json_loadb(text->items, text->count, JSON_ALLOW_NUL, &error);
  if (!value) {
    return failure(STATUS_INVALID_ARGUMENT, "invalid JSON at line %d: %s", error.line, error.text);
  }
  if (!json_is_object(value)) {
    json_decref(value);
    return failure(STATUS_INVALID_ARGUMENT, "the JSON is not an object");
  }
  *out = value;
  return ok();
}

status json_parse_object(const void *text, size_t size_bytes, json_t **out) {
  if (size_bytes > JSON_BYTE_LIMIT) {
    return failure(STATUS_INVALID_ARGUMENT, "%zu bytes of JSON are over the limit of %d",
                   size_bytes, JSON_BYTE_LIMIT);
  }
  const char *start = text;
  size_t mark_bytes = byte_order_mark_bytes(text, size_bytes);
  text_buffer plain = {0};
  status result = respell(start + mark_bytes, start + size_bytes, true, &plain) > JSON_VALUE_LIMIT
                      ? failure(STATUS_INVALID_ARGUMENT, "the JSON is over the limit of %d values",
                                JSON_VALUE_LIMIT)
                      : parse(&plain, out);
  free(plain.items);
  return result;
}
