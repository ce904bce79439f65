// A position in a reply that is still streaming, and functions that match text from there.
//
// To look ahead, copy the cursor and call `expect` functions on the copy. The first that fails, or
// needs more text, sets `match`, and later ones do nothing. Every look-ahead is bounded, so
// retrying as more text arrives takes linear time in all.
#pragma once

#include "text/span.h"

typedef enum {
  FROM_TEXT,
  FROM_CONTROL,  // the name of a control token that is also text, such as "<think>"
  FROM_SPECIAL,  // the name of a special token, which clients do not see
} byte_origin;

// MAY_MATCH: the text so far fits, but more is needed to decide.
typedef enum { MATCH, MAY_MATCH, NO_MATCH } match_result;

typedef struct {
  const char *bytes;
  const uint8_t *origins;  // a byte_origin for each byte
  size_t at, size;
  bool is_final;  // no more will come, so nothing is MAY_MATCH
  match_result match;
} reply_cursor;

// Expects a phrase, given as marked text (text/chat/marked_text.h). Models are loose with white
// space. So each white-space character at either end of the phrase is optional, and any white
// space, or none, is accepted where the phrase has some inside it or has a '>' inside it.
void expect_phrase(reply_cursor *look, span phrase);

static inline void expect(reply_cursor *look, const char *phrase) {
  expect_phrase(look, span_of_text(phrase));
}

// Takes one of these bytes.
void expect_one_of(reply_cursor *look, const char *bytes);

// Takes a run of these bytes, and fails if it is empty or longer than `limit`.
span expect_run(reply_cursor *look, const char *bytes, size_t limit);

void expect_end(reply_cursor *look);

// Takes the phrase if it is there, and returns whether it is.
bool take_optional(reply_cursor *look, span phrase);

// Skips white space while looking ahead, up to a limit.
void skip_space(reply_cursor *look);

// Consumes all the white space at the cursor, and never waits for more text.
void drop_space(reply_cursor *cursor);

// `first`, unless it has failed.
static inline reply_cursor either(reply_cursor first, reply_cursor second) {
  return first.match == NO_MATCH ? second : first;
}

static inline reply_cursor after_phrase(reply_cursor look, span phrase) {
  expect_phrase(&look, phrase);
  return look;
}

// Moves the cursor to where a look ahead has ended, if that matched.
static inline match_result advance_to(reply_cursor *cursor, reply_cursor look) {
  if (look.match == MATCH) cursor->at = look.at;
  return look.match;
}

static inline bool is_white(char byte) {
  return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

// A phrase without the white space at its ends.
span trimmed(span phrase);

static inline span first_line(const char *phrase) {
  span whole = trimmed(span_of_text(phrase));
  const char *end = span_find(whole, "\n");
  return end ? (span){whole.bytes, end - whole.bytes} : whole;
}

// Appends bytes `from` to `to` as a reader should see them: without special tokens, and with a
// plain quotation mark for Gemma's.
void append_visible(byte_array *out, const reply_cursor *cursor, size_t from, size_t to);
