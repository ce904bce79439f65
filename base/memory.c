#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void *or_abort(void *memory) {
  if (memory) return memory;
  fputs("sheaf: out of memory\n", stderr);
  abort();
}

void *allocate(size_t count, size_t item_bytes) {
  return or_abort(calloc(count ? count : 1, item_bytes));
}

void *duplicate(const void *bytes, size_t size_bytes) {
  char *copy = or_abort(malloc(size_bytes + 1));
  if (size_bytes) memcpy(copy, bytes, size_bytes);
  copy[size_bytes] = '\0';
  return copy;
}

char *format_string(const char *format, ...) {
  char *text;
  va_list arguments;
  va_start(arguments, format);
  int length = vasprintf(&text, format, arguments);
  va_end(arguments);
  return or_abort(length < 0 ? NULL : text);
}

void *array_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
  if (items && needed <= *capacity) return items;
  *capacity = needed + needed / 2 + 8;
  return or_abort(reallocarray(items, *capacity, item_bytes));
}

void array_append(void *items, size_t *count, const void *source, size_t extra, size_t item_bytes) {
  if (extra) memcpy((char *)items + *count * item_bytes, source, extra * item_bytes);
  *count += extra;
}
