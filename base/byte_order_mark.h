// UTF-8's byte-order mark, which editors on Windows put at the start of a file.
#pragma once

#include <string.h>

// How many bytes to skip: those of the mark, or 0 if the text has none.
static inline size_t byte_order_mark_bytes(const void *text, size_t size_bytes) {
  return size_bytes >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}
