// Reads a value from a reply as it streams, in JSON or Gemma's variant of it, and writes JSON.
//
// Within a string, markers are text and raw control characters get their escapes.
#pragma once

#include "text/chat/json_scanner.h"
#include "text/chat/reply_cursor.h"

// Starts zeroed, except for `is_gemma`.
typedef struct {
  bool is_gemma;
  json_scanner scanner;
  const char *closing_quote;  // set within one of Gemma's strings
  bool in_bare_key;
} json_reader;

// Leaves it ready for another value, and holding no memory.
void json_reader_reset(json_reader *self);

// Returns MATCH once the value is complete, MAY_MATCH if it needs more text, and NO_MATCH if the
// text at the cursor is malformed.
match_result read_json(json_reader *self, reply_cursor *cursor, byte_array *out);
