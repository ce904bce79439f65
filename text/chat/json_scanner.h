// Validates one JSON value a byte at a time, so that it can be streamed before it is complete.
//
// It checks only RFC 8259's grammar: numbers may have any size, and nesting any depth.
#pragma once

#include "text/span.h"

typedef enum {
  SCAN_VALUE,
  SCAN_FIRST_ITEM,
  SCAN_KEY,
  SCAN_FIRST_KEY,
  SCAN_COLON,
  SCAN_AFTER_VALUE,
  SCAN_WORD,

  // In a number, after:
  SCAN_MINUS,
  SCAN_ZERO,
  SCAN_INTEGER,
  SCAN_POINT,
  SCAN_FRACTION,
  SCAN_E,
  SCAN_EXPONENT_SIGN,
  SCAN_EXPONENT,

  // In a string:
  SCAN_STRING,
  SCAN_ESCAPE,
  SCAN_HEX,
} scan_state;

// Starts zeroed.
typedef struct {
  scan_state state;
  byte_array closers;  // the closing bracket of each open list or object, outermost first
  bool in_key;
  const char *word;  // what is left of true, false or null
  int hex_digits;    // left in an escape
} json_scanner;

// Leaves it ready for another value.
void json_scanner_reset(json_scanner *self);

// Returns false if the byte cannot come next. Even then, it ends a complete number before it.
bool json_scan(json_scanner *self, char byte);

static inline bool json_scan_is_whole(const json_scanner *self) {
  return self->state == SCAN_AFTER_VALUE && !self->closers.count;
}

static inline bool json_scan_in_string(const json_scanner *self) {
  return self->state >= SCAN_STRING;
}

// Whether the text is one value.
bool is_json(span text);
