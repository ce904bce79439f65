// Typed access to parsed JSON, such as a tokenizer.json. Spans borrow from the parsed document.
#pragma once

#include <string.h>

#include "base/json.h"
#include "text/span.h"

// Empty unless the value is a string.
static inline span span_of_json(const json_t *value) {
  return (span){json_is_string(value) ? json_string_value(value) : "", json_string_length(value)};
}

// Its bytes end in a NUL.
static inline span text_field(const json_t *object, const char *key) {
  return span_of_json(json_object_get(object, key));
}

static inline bool field_is(const json_t *object, const char *key, const char *expected) {
  return strcmp(text_field(object, key).bytes, expected) == 0;
}

static inline bool flag_field(const json_t *object, const char *key, bool otherwise) {
  const json_t *value = json_object_get(object, key);
  return json_is_boolean(value) ? json_is_true(value) : otherwise;
}

static inline status unsupported_field(const json_t *object, const char *key) {
  return failure(STATUS_UNIMPLEMENTED, "the %s \"%s\" is not supported", key,
                 text_field(object, key).bytes);
}
