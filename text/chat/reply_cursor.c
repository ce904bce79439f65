#include "text/chat/reply_cursor.h"

#include "text/chat/marked_text.h"

// A longer run of white space is text, and not part of a marker.
enum { SPACE_LIMIT = 64 };

// Whether there is a byte to look at. If one may still come, the match has to wait for it.
static bool has_byte(reply_cursor *look) {
  if (look->match != MATCH) return false;
  if (look->at == look->size && !look->is_final) look->match = MAY_MATCH;
  return look->at < look->size;
}

static void take_if(reply_cursor *look, bool fits) {
  look->at += fits;
  if (!fits && look->match == MATCH) look->match = NO_MATCH;
}

static bool is_next(reply_cursor *look, const char *bytes) {
  return has_byte(look) && look->bytes[look->at] && strchr(bytes, look->bytes[look->at]);
}

void skip_space(reply_cursor *look) {
  for (int i = 0; i < SPACE_LIMIT && has_byte(look) && is_white(look->bytes[look->at]); i++) {
    look->at++;
  }
}

void drop_space(reply_cursor *cursor) {
  while (cursor->at < cursor->size && is_white(cursor->bytes[cursor->at])) cursor->at++;
}

span trimmed(span phrase) {
  while (phrase.size && is_white(*phrase.bytes)) phrase = span_slice(phrase, 1, phrase.size);
  while (phrase.size && is_white(phrase.bytes[phrase.size - 1])) phrase.size--;
  return phrase;
}

void expect_phrase(reply_cursor *look, span phrase) {
  span core = trimmed(phrase);
  const char *core_end = core.bytes + core.size, *end = phrase.bytes + phrase.size;
  for (const char *wanted = phrase.bytes; wanted < end && look->match == MATCH; wanted++) {
    if (wanted < core.bytes || wanted >= core_end) {
      look->at += has_byte(look) && look->bytes[look->at] == *wanted;
      continue;
    }
    if (is_white(*wanted) || (wanted > core.bytes && wanted[-1] == '>')) skip_space(look);
    if (is_white(*wanted)) continue;
    bool needs_token = *wanted == *MARK;
    wanted += needs_token;
    take_if(look, has_byte(look) && look->bytes[look->at] == *wanted &&
                      (!needs_token || look->origins[look->at] != FROM_TEXT));
  }
}

void expect_one_of(reply_cursor *look, const char *bytes) {
  take_if(look, is_next(look, bytes));
}

span expect_run(reply_cursor *look, const char *bytes, size_t limit) {
  size_t start = look->at;
  expect_one_of(look, bytes);
  while (is_next(look, bytes)) take_if(look, look->at - start < limit);
  return (span){look->bytes + start, look->at - start};
}

void expect_end(reply_cursor *look) {
  if (has_byte(look)) look->match = NO_MATCH;
}

bool take_optional(reply_cursor *look, span phrase) {
  reply_cursor after = after_phrase(*look, phrase);
  *look = either(after, *look);
  return after.match == MATCH;
}

void append_visible(byte_array *out, const reply_cursor *cursor, size_t from, size_t to) {
  for (size_t at = from; at < to; at++) {
    if (cursor->origins[at] != FROM_SPECIAL) {
      ARRAY_PUSH(out, cursor->bytes[at]);
    } else if (cursor->bytes[at] == '"') {  // the middle of GEMMA_QUOTE
      ARRAY_PUSH(out, '"');
    }
  }
}
