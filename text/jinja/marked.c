#include "text/jinja/marked.h"

#include <string.h>
#include <utf8proc.h>

#include "base/numbers.h"

string string_slice(string text, size_t start, size_t end) {
  text.bytes += start;
  if (text.foreign) text.foreign += start;
  text.size = end - start;
  return text;
}

bool string_is(string text, const char *other) {
  return strlen(other) == text.size && memcmp(text.bytes, other, text.size) == 0;
}

int string_compare(workspace *work, string left, string right) {
  size_t shared = MIN(left.size, right.size);
  spend(work, shared / BYTES_PER_STEP);
  int order = memcmp(left.bytes, right.bytes, shared);
  return order ? order : (left.size > right.size) - (left.size < right.size);
}

// Templates build long text by adding to a string again and again, which this keeps linear.
string string_join(workspace *work, string left, string right) {
  writer *out = left.source;
  if (!out || left.bytes + left.size != out->bytes + out->size) {
    out = TAKE(work, writer, 1);
    write_string(work, out, left);
  }
  write_string(work, out, right);
  string whole = string_slice(written(out), out->size - left.size - right.size, out->size);
  whole.source = out->size ? out : NULL;
  return whole;
}

size_t string_find(workspace *work, string text, string wanted, size_t from) {
  const char *found = memmem(text.bytes + from, text.size - from, wanted.bytes, wanted.size);
  size_t end = found ? (size_t)(found - text.bytes) : text.size;
  spend(work, 1 + (end - from + wanted.size) / BYTES_PER_STEP);
  return found ? end : SIZE_MAX;
}

string string_character(string text, size_t at) {
  return string_slice(text, at, at + character_at(span_of_string(text), at).size);
}

size_t string_length(workspace *work, string text) {
  spend(work, text.size / BYTES_PER_STEP);
  return character_count(span_of_string(text));
}

bool is_space(int32_t code_point) {
  if (code_point <= ' ') return (code_point >= '\t' && code_point <= '\r') || code_point >= 0x1C;
  utf8proc_category_t kind = utf8proc_category(code_point);
  return code_point == 0x85 || (kind >= UTF8PROC_CATEGORY_ZS && kind <= UTF8PROC_CATEGORY_ZP);
}

static bool is_stripped(workspace *work, span character, const string *characters) {
  spend(work, 1);
  if (!characters) return is_space(code_point_of(character));
  string wanted = {.bytes = character.bytes, .size = character.size};
  return string_find(work, *characters, wanted, 0) != SIZE_MAX;
}

string string_strip(workspace *work, string text, const string *characters, string_ends ends) {
  span whole = span_of_string(text);
  size_t start = 0, end = text.size;
  while (ends & LEFT_END && start < end &&
         is_stripped(work, character_at(whole, start), characters)) {
    start += character_at(whole, start).size;
  }
  while (ends & RIGHT_END && start < end &&
         is_stripped(work, character_before(whole, end), characters)) {
    end -= character_before(whole, end).size;
  }
  return string_slice(text, start, end);
}

static void put(writer *out, string text) {
  memcpy(out->bytes + out->size, text.bytes, text.size);
  if (text.foreign) {
    memcpy(out->foreign + out->size, text.foreign, text.size);
  } else {
    memset(out->foreign + out->size, text.all_foreign, text.size);
  }
  out->size += text.size;
}

void write_string(workspace *work, writer *out, string text) {
  if (!text.size) return;
  if (out->size + text.size > out->capacity) {
    string before = written(out);
    size_t capacity = (out->size + text.size) * 3 / 2 + 32;
    *out = (writer){TAKE(work, char, capacity), TAKE(work, bool, capacity), 0, capacity};
    put(out, before);
  }
  put(out, text);
}

void write_own(workspace *work, writer *out, const char *text) {
  write_string(work, out, own_string(text));
}

static bool starts_foreign(string text) {
  return text.foreign && text.size ? text.foreign[0] : text.all_foreign;
}

void write_like(workspace *work, writer *out, const char *text, string like) {
  string marked = own_string(text);
  marked.all_foreign = starts_foreign(like);
  write_string(work, out, marked);
}

void write_code_point(workspace *work, writer *out, int32_t code_point, string like) {
  uint8_t bytes[4];
  size_t size = utf8proc_encode_char(code_point, bytes);
  write_string(work, out,
               (string){(const char *)bytes, .size = size, .all_foreign = starts_foreign(like)});
}

string written(const writer *out) {
  return (string){out->size ? out->bytes : "", out->foreign, .size = out->size};
}
