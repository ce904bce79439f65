#include "base/json_input.h"

#include <inttypes.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "base/byte_order_mark.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/random.h"

// jansson reads a byte at a time, which is slow for an image in base64. So long strings that have
// no escapes are replaced by short placeholders before parsing, and put back into the parsed value.
enum { LONG_STRING_BYTES = 1024, RUN_BYTES = 64, MARK_BYTES = 16 };

typedef struct {
  const char *start;
  size_t size_bytes;
} long_string;

typedef struct {
  ARRAY(long_string) strings;
  char mark[MARK_BYTES + 1];  // random; a placeholder is this and an index into `strings`
} lifted;

static inline bool is_special(int8_t byte) {
  return (byte < ' ') | (byte == '"') | (byte == '\\');  // Bytes past ASCII are negative.
}

// The length of the leading run of ASCII that needs no escape in a JSON string.
static size_t count_plain(const char *text, size_t size_bytes) {
  size_t at = 0;
  for (; at + RUN_BYTES <= size_bytes; at += RUN_BYTES) {
    uint8_t found = 0;
    for (int i = 0; i < RUN_BYTES; i++) found |= is_special((int8_t)text[at + i]);
    if (found) break;
  }
  while (at < size_bytes && !is_special((int8_t)text[at])) at++;
  return at;
}

// Checks the limits, and in the same scan finds the long strings.
static status check_shape(const char *text, size_t size_bytes, lifted *out) {
  long depth = 0, containers = 0, items = 0;
  bool in_string = false, follows_long_string = false;
  for (size_t at = 0; at < size_bytes; at++) {
    char byte = text[at];
    in_string ^= byte == '"';
    if (in_string && byte == '"') {
      size_t plain = count_plain(text + at + 1, size_bytes - at - 1), end = at + 1 + plain;
      follows_long_string = plain >= LONG_STRING_BYTES && end < size_bytes && text[end] == '"';
      if (follows_long_string) ARRAY_PUSH(&out->strings, (long_string){text + at + 1, plain});
      at += plain;
    }
    at += in_string && byte == '\\';
    if (in_string) continue;
    if (byte == ':' && follows_long_string) {  // it was a key, and keys are not replaced
      out->strings.count--;
      follows_long_string = false;
    }
    bool opens = byte == '{' || byte == '[';
    depth += opens - (byte == '}' || byte == ']');
    containers += opens;
    items += byte == ',';
    if (depth > JSON_INPUT_DEPTH) {
      return failure(STATUS_INVALID_ARGUMENT, "the JSON nests deeper than %d", JSON_INPUT_DEPTH);
    }
  }
  if (containers <= JSON_INPUT_CONTAINERS && items <= JSON_INPUT_ITEMS) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "the JSON has over %d lists and objects, or %d items",
                 JSON_INPUT_CONTAINERS, JSON_INPUT_ITEMS);
}

static status parse(const char *text, size_t size_bytes, json_t **out) {
  json_error_t error;
  *out = json_load_wide(text, size_bytes, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
  if (*out) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "invalid JSON at byte %d: %s", error.position,
                 error.text);
}

static void put_back(const lifted *self, json_t *value) {
  const char *text = json_string_value(value), *key;
  if (text && !strncmp(text, self->mark, MARK_BYTES)) {
    long_string original = self->strings.items[strtoul(text + MARK_BYTES, NULL, 10)];
    json_string_setn_nocheck(value, original.start, original.size_bytes);
  }
  size_t index;
  json_t *inner;
  json_array_foreach(value, index, inner) put_back(self, inner);
  json_object_foreach(value, key, inner) put_back(self, inner);
}

static status parse_around(lifted *self, const char *text, size_t size_bytes, json_t **out) {
  snprintf(self->mark, sizeof self->mark, "%016" PRIx64, secret_bits());
  ARRAY(char) rest = {0};
  const char *copied = text;
  for (size_t i = 0; i < self->strings.count; i++) {
    long_string next = self->strings.items[i];
    ARRAY_APPEND(&rest, copied, next.start - copied);
    char name[2 * MARK_BYTES + 8];
    size_t name_bytes = snprintf(name, sizeof name, "%s%zu", self->mark, i);
    ARRAY_APPEND(&rest, name, name_bytes);
    copied = next.start + next.size_bytes;
  }
  ARRAY_APPEND(&rest, copied, text + size_bytes - copied);
  status result = parse(rest.items, rest.count, out);
  free(rest.items);
  if (result.code != STATUS_OK) return parse(text, size_bytes, out);  // for the error's position
  put_back(self, *out);
  return ok();
}

status json_parse_input(const void *text, size_t size_bytes, json_t **out) {
  size_t mark_bytes = byte_order_mark_bytes(text, size_bytes);
  const char *start = size_bytes ? (const char *)text + mark_bytes : "";
  size_bytes -= mark_bytes;
  lifted found = {0};
  status result = check_shape(start, size_bytes, &found);
  if (result.code == STATUS_OK) {
    result = found.strings.count ? parse_around(&found, start, size_bytes, out)
                                 : parse(start, size_bytes, out);
  }
  free(found.strings.items);
  return result;
}
