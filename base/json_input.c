#include "base/json_input.h"

#include "base/byte_order_mark.h"
#include "base/json.h"

static status check_shape(const char *text, size_t size_bytes) {
  long depth = 0, containers = 0, items = 0;
  bool in_string = false;
  for (size_t at = 0; at < size_bytes; at++) {
    char byte = text[at];
    in_string ^= byte == '"';
    at += in_string && byte == '\\';
    if (in_string) continue;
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

status json_parse_input(const void *text, size_t size_bytes, json_t **out) {
  size_t mark_bytes = byte_order_mark_bytes(text, size_bytes);
  const char *start = size_bytes ? (const char *)text + mark_bytes : "";
  TRY(check_shape(start, size_bytes - mark_bytes));
  json_error_t error;
  *out = json_load_wide(start, size_bytes - mark_bytes, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
  if (*out) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "invalid JSON at byte %d: %s", error.position,
                 error.text);
}
