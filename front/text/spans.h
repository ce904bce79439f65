// Converts between a message's strings and the spans that text/ works on. Both borrow the bytes.
#pragma once

#include "rpc/message.h"
#include "text/span.h"

// The result's bytes are never NULL.
static inline span span_of_bytes(byte_string text) {
  return (span){text.len ? (const char *)text.data : "", text.len};
}

static inline byte_string bytes_of_span(span text) {
  return (byte_string){.len = text.size, .data = (uint8_t *)text.bytes};
}
