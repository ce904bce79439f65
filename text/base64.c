#include "text/base64.h"

#include <ctype.h>
#include <openssl/evp.h>

bool append_base64_bytes(byte_array *out, span text) {
  byte_array joined = {0};
  if (text.size && memchr(text.bytes, '\n', text.size)) {
    for (size_t i = 0; i < text.size; i++) {
      if (!isspace((uint8_t)text.bytes[i])) ARRAY_PUSH(&joined, text.bytes[i]);
    }
    text = span_of(&joined);
  }
  while (text.size && text.bytes[text.size - 1] == '=') text.size--;
  size_t whole = text.size / 4 * 4, size_bytes = text.size * 3 / 4;
  ARRAY_RESERVE(out, whole / 4 * 3 + 3);
  uint8_t last[4] = {'A', 'A', 'A', 'A'}, *bytes = (uint8_t *)out->items + out->count;
  if (text.size) memcpy(last, text.bytes + whole, text.size - whole);
  bool is_valid =
      size_bytes &&
      EVP_DecodeBlock(bytes, (const uint8_t *)text.bytes, (int)whole) == (int)(whole / 4 * 3) &&
      EVP_DecodeBlock(bytes + whole / 4 * 3, last, sizeof last) == 3;
  free(joined.items);
  if (is_valid) out->count += size_bytes;
  return is_valid;
}
