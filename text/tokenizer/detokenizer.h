// Turns a stream of generated tokens into text, and ends it at a stop string.
//
// Each piece of text is valid UTF-8: bytes are held back until their character is whole, and
// invalid ones become U+FFFD. Text that may begin a stop string is held back too, so no part of a
// stop string is ever returned. Special tokens and ids outside the vocabulary give no text. Time
// is linear in the text. A detokenizer borrows its tokenizer and serves one thread at a time.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"
#include "text/tokenizer/tokenizer.h"

typedef struct detokenizer detokenizer;

enum { MAX_STOP_STRINGS = 64, MAX_STOP_STRING_BYTES = 4096 };

typedef struct {
  // The tokens before the stream, or only the last few. They give no text, but decide whether the
  // first word keeps its leading space and may hold the start of its first character.
  const int32_t *prompt;
  size_t prompt_count;
  const char *const *stops;
  size_t stop_count;
} detokenizer_options;

typedef struct {
  size_t start, end;
} text_range;

typedef struct {
  const char *text;  // ends in a NUL, may hold others, and lasts until the next call
  size_t size_bytes;
  bool stopped;  // a stop string is complete: `text` ends before it, and no more text follows
  // Where `text` has control tokens that are not special, such as "<think>". Such a token is never
  // split between pieces, but a stop string may cut it short.
  const text_range *controls;
  size_t control_count;
} text_piece;

// Copies what it needs of `options`. A stop string that is empty, invalid UTF-8 or past the limits
// is INVALID_ARGUMENT.
MUST_USE status detokenizer_create(const tokenizer *vocabulary, detokenizer_options options,
                                   detokenizer **out_stream);
void detokenizer_destroy(detokenizer *stream);

// Takes the next token and returns the text that is now certain, which may be none.
text_piece detokenizer_push(detokenizer *stream, int32_t token);

// Returns the text that was held back. Any tokens after this start afresh.
text_piece detokenizer_finish(detokenizer *stream);

// While this is set, a stop string that is completed is text like any other.
void detokenizer_ignore_stops(detokenizer *stream, bool ignores);

// The stop string that ended the stream, or an empty span.
span detokenizer_stop_string(const detokenizer *stream);

// Whether the last token has left a character unfinished.
bool detokenizer_is_within_character(const detokenizer *stream);
