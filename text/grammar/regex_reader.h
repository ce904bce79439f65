// Reads a regular expression's text: its single characters, escapes and classes.
#pragma once

#include "text/grammar/characters.h"

typedef struct {
  expr_pool *pool;
  span pattern;
  size_t at;
  const char *fault;  // the first error, after which `at` is at the pattern's end
  size_t fault_at;
} regex_reader;

void regex_refuse(regex_reader *self, const char *why);

// The next byte, or -1 at the end.
static inline int regex_peek(const regex_reader *self) {
  return self->at < self->pattern.size ? (uint8_t)self->pattern.bytes[self->at] : -1;
}

// Moves past `text`, if it comes next.
bool regex_take(regex_reader *self, const char *text);

// Reads one character, escape, class or ".", and adds the characters that it matches to `out`.
void regex_read_characters(regex_reader *self, char_set *out);
