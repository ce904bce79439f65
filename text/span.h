// Runs of bytes, and the UTF-8 characters in them.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/memory.h"
#include "base/status.h"

// Borrowed bytes, which may hold NUL and need not end in one.
typedef struct {
  const char *bytes;
  size_t size;
} span;

typedef ARRAY(char) byte_array;

#define SPAN(literal) ((span){literal, sizeof(literal) - 1})

// The arguments of "%.*s".
#define SPAN_FORMAT(text) (int)(text).size, (text).bytes

static inline span span_slice(span text, size_t start, size_t end) {
  return (span){text.bytes + start, end - start};
}

static inline span span_of_text(const char *text) {
  return (span){text, strlen(text)};
}

static inline bool spans_equal(span left, span right) {
  return left.size == right.size && (!left.size || memcmp(left.bytes, right.bytes, left.size) == 0);
}

// Where `text` first holds `wanted`, or NULL.
static inline const char *span_find(span text, const char *wanted) {
  return text.size ? (const char *)memmem(text.bytes, text.size, wanted, strlen(wanted)) : NULL;
}

static inline span span_of(const byte_array *array) {
  return (span){array->items, array->count};
}

static inline void append_span(byte_array *array, span text) {
  ARRAY_APPEND(array, text.bytes, text.size);
}

// Names the offset of the first byte that is not UTF-8.
MUST_USE status utf8_check(span text);

// The rest take valid UTF-8.

// The character that starts at `at`, and the one that ends there.
span character_at(span text, size_t at);
span character_before(span text, size_t at);

// Counts a character that is cut short at the end, too.
size_t character_count(span text);

int32_t code_point_of(span character);
void append_code_point(byte_array *array, int32_t code_point);
