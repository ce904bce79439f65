#include "text/grammar/regex_reader.h"

#include <ctype.h>

// Returned in place of a character by a function that has added a class such as \d to its set.
enum { A_CLASS = -1 };

static const char_range digits[] = {{'0', '9'}};
static const char_range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
static const char_range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
static const char_range spaces[] = {
    {'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
    {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};

void regex_refuse(regex_reader *self, const char *why) {
  if (self->fault) return;
  self->fault = why;
  self->fault_at = self->at;
  self->at = self->pattern.size;
}

bool regex_take(regex_reader *self, const char *text) {
  size_t size = strlen(text);
  if (self->pattern.size - self->at < size) return false;
  if (memcmp(self->pattern.bytes + self->at, text, size) != 0) return false;
  self->at += size;
  return true;
}

static int32_t next_character(regex_reader *self) {
  if (regex_peek(self) < 0) {
    regex_refuse(self, "it ends too soon");
    return 0;
  }
  span character = character_at(self->pattern, self->at);
  self->at += character.size;
  return code_point_of(character);
}

// Frees `part`.
static int32_t add_class(char_set *out, char_set part, bool is_inverted) {
  if (is_inverted) char_set_invert(&part);
  ARRAY_APPEND(out, part.items, part.count);
  free(part.items);
  return A_CLASS;
}

static int32_t add_list(char_set *out, const char_range *list, size_t count, bool is_inverted) {
  char_set part = {0};
  ARRAY_APPEND(&part, list, count);
  return add_class(out, part, is_inverted);
}

static int32_t read_category(regex_reader *self, char_set *out, bool is_inverted) {
  bool has_braces = regex_take(self, "{");
  size_t start = self->at;
  do {
    next_character(self);
  } while (has_braces && regex_peek(self) != '}' && !self->fault);
  char_set part = {0};
  if (!char_set_add_category(&part, span_slice(self->pattern, start, self->at))) {
    regex_refuse(self, "\\p takes only a general category, such as L or Nd");
  }
  if (has_braces) regex_take(self, "}");
  pool_spend(self->pool, 4096);  // about how many runs of categories there are
  return add_class(out, part, is_inverted);
}

// Reads `count` hex digits, or any number of them in braces.
static int32_t read_hex(regex_reader *self, int count) {
  bool has_braces = regex_take(self, "{");
  int32_t value = 0;
  for (int i = 0; has_braces ? !i || !regex_take(self, "}") : i < count; i++) {
    int digit = regex_peek(self);
    if (isxdigit(digit)) {
      value = value * 16 + (isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
    }
    if (!isxdigit(digit) || value > LAST_CODE_POINT) {
      regex_refuse(self, "an escape names no character");
      return 0;
    }
    self->at++;
  }
  return value;
}

static int32_t read_utf16(regex_reader *self) {
  int32_t high = read_hex(self, 4);
  size_t after = self->at;
  if (high >> 10 != 0xD800 >> 10 || !regex_take(self, "\\u")) return high;
  int32_t low = read_hex(self, 4);
  if (low >> 10 == 0xDC00 >> 10) return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
  if (!self->fault) self->at = after;
  return high;
}

// A character or an escape.
static int32_t read_member(regex_reader *self, char_set *out) {
  if (!regex_take(self, "\\")) return next_character(self);
  int32_t letter = next_character(self);
  if (letter > 0x7F || !isalnum(letter)) return letter;
  static const char letters[] = "bfnrtv", controls[] = "\b\f\n\r\t\v";
  if (strchr(letters, letter)) return controls[strchr(letters, letter) - letters];
  if (letter == 'x') return read_hex(self, 2);
  if (letter == 'u') return read_utf16(self);
  if (letter == '0' && !isdigit(regex_peek(self))) return 0;
  if (letter == 'c' && isalpha(regex_peek(self))) return next_character(self) % 32;
  switch (tolower(letter)) {
    case 'd':
      return add_list(out, digits, COUNT_OF(digits), isupper(letter));
    case 'w':
      return add_list(out, word, COUNT_OF(word), isupper(letter));
    case 's':
      return add_list(out, spaces, COUNT_OF(spaces), isupper(letter));
    case 'p':
      return read_category(self, out, isupper(letter));
    default:
      regex_refuse(self, "back-references and unknown escapes are not supported");
      return 0;
  }
}

static void read_range(regex_reader *self, char_set *out) {
  if (regex_take(self, "[:")) regex_refuse(self, "POSIX classes are not supported");
  int32_t first = read_member(self, out), last = first;
  if (first == A_CLASS) return;
  if (regex_take(self, "-]")) {
    self->at -= 2;
  } else if (regex_take(self, "-")) {
    last = read_member(self, out);
  }
  if (last == A_CLASS) {  // as in [a-\d], where the dash is itself
    ARRAY_PUSH(out, (char_range){'-', '-'});
    last = first;
  }
  if (last < first) regex_refuse(self, "a range runs backwards");
  if (first <= last) ARRAY_PUSH(out, (char_range){first, last});
}

void regex_read_characters(regex_reader *self, char_set *out) {
  if (regex_take(self, ".")) {
    add_list(out, line_ends, COUNT_OF(line_ends), true);
  } else if (regex_take(self, "[")) {
    bool is_inverted = regex_take(self, "^");
    while (!regex_take(self, "]") && !self->fault && pool_spend(self->pool, 16)) {
      read_range(self, out);
      if (out->count > 1 << 20) regex_refuse(self, "a class is too large");
    }
    if (is_inverted) char_set_invert(out);
  } else {
    int32_t only = read_member(self, out);
    if (only != A_CLASS) ARRAY_PUSH(out, (char_range){only, only});
  }
}
