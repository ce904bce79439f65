#include "text/tokenizer/byte_tokens.h"

#include <ctype.h>
#include <string.h>

// Printable Latin-1 stands for itself. The other bytes take the characters from U+0100, in order.
static const struct {
  int first_byte, count, first_letter;
} LETTERS[] = {
    {0x21, 94, 0x21}, {0x00, 33, 0x100}, {0x7F, 34, 0x121},
    {0xA1, 12, 0xA1}, {0xAD, 1, 0x143},  {0xAE, 82, 0xAE},
};

static int32_t letter_of(uint8_t byte) {
  for (size_t i = 0;; i++) {
    int offset = byte - LETTERS[i].first_byte;
    if (offset >= 0 && offset < LETTERS[i].count) return LETTERS[i].first_letter + offset;
  }
}

// Negative if the character stands for no byte.
static int byte_of(int32_t letter) {
  for (size_t i = 0; i < COUNT_OF(LETTERS); i++) {
    int offset = letter - LETTERS[i].first_letter;
    if (offset >= 0 && offset < LETTERS[i].count) return LETTERS[i].first_byte + offset;
  }
  return -1;
}

void append_byte_letters(byte_array *out, span bytes) {
  for (size_t i = 0; i < bytes.size; i++) append_code_point(out, letter_of(bytes.bytes[i]));
}

void append_bytes_of_letters(byte_array *out, span token) {
  size_t start = out->count;
  for (size_t at = 0; at < token.size;) {
    span letter = character_at(token, at);
    int byte = byte_of(code_point_of(letter));
    if (byte < 0) {
      out->count = start;
      append_span(out, token);
      return;
    }
    ARRAY_PUSH(out, (char)byte);
    at += letter.size;
  }
}

void append_bytes_of_token(byte_array *out, span token) {
  const uint8_t *text = (const uint8_t *)token.bytes;
  if (token.size == 6 && memcmp(text, "<0x", 3) == 0 && isxdigit(text[3]) && isxdigit(text[4]) &&
      text[5] == '>') {
    ARRAY_PUSH(out, (char)strtol(token.bytes + 3, NULL, 16));
  } else {
    append_span(out, token);
  }
}
