// Parses the JSON files of checkpoints, which often break the standard. Any thread may call it.
//
// A byte-order mark is skipped. Python's NaN, Infinity and -Infinity become strings of those words,
// so they are harmless in a key that nobody reads and refused in one that must be a number. An
// integer beyond 64 bits becomes a real. A string value may hold NUL, and a key may not.
#pragma once

#include <jansson.h>
#include <stddef.h>

#include "base/status.h"

// Far above the largest tokenizer, which has 2 million values in 33 MB.
enum { JSON_BYTE_LIMIT = 128 << 20, JSON_VALUE_LIMIT = 8 << 20 };

// Parses an object, to be released with `json_decref`. Text that is malformed or past a limit is
// INVALID_ARGUMENT, with the line; the caller adds the file's name.
MUST_USE status json_parse_object(const void *text, size_t size_bytes, json_t **out);

// jansson's `json_loadb`, except that an integer beyond 64 bits becomes a real.
json_t *json_load_wide(const char *text, size_t size_bytes, size_t flags, json_error_t *error);
