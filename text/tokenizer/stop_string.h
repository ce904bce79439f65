// Watches a stream of text for one string, reading each byte once (Knuth, Morris and Pratt).
#pragma once

#include <stdbool.h>

#include "text/span.h"

typedef struct {
  char *bytes;
  size_t size;
  size_t *fallbacks;  // [n]: the longest proper prefix that also ends the first n bytes
  size_t matched;     // how much of the string the stream ends with
} stop_string;

// `text` is not empty.
void stop_string_init(stop_string *stop, span text);
void stop_string_deinit(stop_string *stop);

// Reads `text` until it ends or the string is complete, and returns how many bytes that took.
size_t stop_string_scan(stop_string *stop, span text);

// Goes on past a complete match, to look for the next.
static inline void stop_string_resume(stop_string *stop) {
  stop->matched = stop->fallbacks[stop->size];
}

static inline bool stop_string_is_complete(const stop_string *stop) {
  return stop->matched == stop->size;
}
