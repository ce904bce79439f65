#include "text/span.h"

#include <utf8proc.h>

status utf8_check(span text) {
  for (size_t at = 0; at < text.size;) {
    int32_t code_point;
    utf8proc_ssize_t size =
        utf8proc_iterate((const uint8_t *)text.bytes + at, text.size - at, &code_point);
    if (size < 0) return failure(STATUS_INVALID_ARGUMENT, "invalid UTF-8 at byte %zu", at);
    at += size;
  }
  return ok();
}

span character_at(span text, size_t at) {
  return (span){text.bytes + at, utf8proc_utf8class[(uint8_t)text.bytes[at]]};
}

span character_before(span text, size_t at) {
  size_t start = at - 1;
  while ((text.bytes[start] & 0xC0) == 0x80) start--;
  return span_slice(text, start, at);
}

size_t character_count(span text) {
  size_t count = 0;
  for (size_t at = 0; at < text.size; at++) count += (text.bytes[at] & 0xC0) != 0x80;
  return count;
}

int32_t code_point_of(span character) {
  if (character.size == 1) return character.bytes[0];
  int32_t code_point;
  utf8proc_iterate((const uint8_t *)character.bytes, character.size, &code_point);
  return code_point;
}

void append_code_point(byte_array *array, int32_t code_point) {
  ARRAY_RESERVE(array, 4);
  array->count += utf8proc_encode_char(code_point, (uint8_t *)array->items + array->count);
}
