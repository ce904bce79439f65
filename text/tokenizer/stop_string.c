#include "text/tokenizer/stop_string.h"

static size_t advance(const stop_string *stop, size_t matched, char byte) {
  while (matched && stop->bytes[matched] != byte) matched = stop->fallbacks[matched];
  return matched + (stop->bytes[matched] == byte);
}

void stop_string_init(stop_string *stop, span text) {
  *stop = (stop_string){.bytes = duplicate(text.bytes, text.size),
                        .size = text.size,
                        .fallbacks = NEW_ARRAY(size_t, text.size + 1)};
  for (size_t n = 2; n <= text.size; n++) {
    stop->fallbacks[n] = advance(stop, stop->fallbacks[n - 1], text.bytes[n - 1]);
  }
}

void stop_string_deinit(stop_string *stop) {
  free(stop->bytes);
  free(stop->fallbacks);
}

size_t stop_string_scan(stop_string *stop, span text) {
  size_t at = 0;
  while (at < text.size && !stop_string_is_complete(stop)) {
    stop->matched = advance(stop, stop->matched, text.bytes[at++]);
  }
  return at;
}
