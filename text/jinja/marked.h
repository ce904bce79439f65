// Immutable strings of valid UTF-8, with a flag for each byte that says whether it is foreign (see
// jinja.h).
#pragma once

#include <string.h>

#include "text/jinja/workspace.h"
#include "text/span.h"

// A string builder. Strings that point into it stay valid as it grows. Starts zeroed.
typedef struct {
  char *bytes;
  bool *foreign;
  size_t size, capacity;
} writer;

typedef struct {
  const char *bytes;
  const bool *foreign;  // NULL: every byte is as `all_foreign` says
  size_t size;
  writer *source;  // optional: the builder that holds it, so that it can grow without a copy
  bool all_foreign;
  bool is_markup;  // has been through `safe`
} string;

static inline string own_string(const char *text) {
  return (string){.bytes = text, .size = strlen(text)};
}

static inline span span_of_string(string text) {
  return (span){text.bytes, text.size};
}

// The arguments of "%.*s", for a message.
#define STRING_FORMAT(text) (int)((text).size < 400 ? (text).size : 400), (text).bytes

string string_slice(string text, size_t start, size_t end);
bool string_is(string text, const char *other);
int string_compare(workspace *work, string left, string right);
string string_join(workspace *work, string left, string right);

// The offset of the first `wanted` at or after `from`, or SIZE_MAX.
size_t string_find(workspace *work, string text, string wanted, size_t from);

// The character that starts at `at`.
string string_character(string text, size_t at);
size_t string_length(workspace *work, string text);

// As Python's `str.isspace` has it.
bool is_space(int32_t code_point);

// Removes `characters`, or white space if that is NULL.
typedef enum { LEFT_END = 1, RIGHT_END = 2, BOTH_ENDS = 3 } string_ends;
string string_strip(workspace *work, string text, const string *characters, string_ends ends);

void write_string(workspace *work, writer *out, string text);
void write_own(workspace *work, writer *out, const char *text);

// These write text that is foreign if the first byte of `like` is.
void write_like(workspace *work, writer *out, const char *text, string like);
void write_code_point(workspace *work, writer *out, int32_t code_point, string like);

string written(const writer *out);
