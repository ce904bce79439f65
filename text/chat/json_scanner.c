#include "text/chat/json_scanner.h"

#include <ctype.h>

#include "text/chat/reply_cursor.h"

void json_scanner_reset(json_scanner *self) {
  free(self->closers.items);
  *self = (json_scanner){0};
}

static bool move_to(json_scanner *self, scan_state next) {
  self->state = next;
  return true;
}

static bool start_string(json_scanner *self, bool is_key) {
  self->in_key = is_key;
  return move_to(self, SCAN_STRING);
}

static bool scan_string(json_scanner *self, char byte) {
  if (self->state == SCAN_HEX) {
    if (!isxdigit((uint8_t)byte)) return false;
    self->hex_digits--;
    return move_to(self, self->hex_digits ? SCAN_HEX : SCAN_STRING);
  }
  if (self->state == SCAN_ESCAPE) {
    self->hex_digits = 4;
    if (byte == 'u') return move_to(self, SCAN_HEX);
    return byte && strchr("\"\\/bfnrt", byte) && move_to(self, SCAN_STRING);
  }
  if (byte == '"') return move_to(self, self->in_key ? SCAN_COLON : SCAN_AFTER_VALUE);
  return byte == '\\' ? move_to(self, SCAN_ESCAPE) : (uint8_t)byte >= ' ';
}

// The state after a byte, which is SCAN_AFTER_VALUE if the number has ended before it, and
// SCAN_VALUE if the number is malformed.
static scan_state number_step(scan_state state, char byte) {
  bool is_digit = isdigit((uint8_t)byte);
  switch (state) {
    case SCAN_MINUS:
      return byte == '0' ? SCAN_ZERO : is_digit ? SCAN_INTEGER : SCAN_VALUE;
    case SCAN_POINT:
      return is_digit ? SCAN_FRACTION : SCAN_VALUE;
    case SCAN_E:
    case SCAN_EXPONENT_SIGN:
      if (state == SCAN_E && (byte == '+' || byte == '-')) return SCAN_EXPONENT_SIGN;
      return is_digit ? SCAN_EXPONENT : SCAN_VALUE;
    default:
      if (is_digit && state != SCAN_ZERO) return state;
      if (byte == '.' && state <= SCAN_INTEGER) return SCAN_POINT;
      return (byte == 'e' || byte == 'E') && state != SCAN_EXPONENT ? SCAN_E : SCAN_AFTER_VALUE;
  }
}

static bool start_value(json_scanner *self, char byte) {
  if (byte == '"') return start_string(self, false);
  if (byte == '{' || byte == '[') {
    ARRAY_PUSH(&self->closers, byte == '{' ? '}' : ']');
    return move_to(self, byte == '{' ? SCAN_FIRST_KEY : SCAN_FIRST_ITEM);
  }
  if (byte == '-') return move_to(self, SCAN_MINUS);
  if (isdigit((uint8_t)byte)) return move_to(self, number_step(SCAN_MINUS, byte));
  self->word = byte == 't' ? "rue" : byte == 'f' ? "alse" : byte == 'n' ? "ull" : NULL;
  return self->word && move_to(self, SCAN_WORD);
}

static bool scan_structure(json_scanner *self, char byte) {
  if (is_white(byte)) return true;
  const char *closer = self->closers.count ? &self->closers.items[self->closers.count - 1] : NULL;
  bool may_close = self->state == SCAN_FIRST_ITEM || self->state == SCAN_FIRST_KEY ||
                   self->state == SCAN_AFTER_VALUE;
  if (may_close && closer && byte == *closer) {
    self->closers.count--;
    return move_to(self, SCAN_AFTER_VALUE);
  }
  switch (self->state) {
    case SCAN_KEY:
    case SCAN_FIRST_KEY:
      return byte == '"' && start_string(self, true);
    case SCAN_COLON:
      return byte == ':' && move_to(self, SCAN_VALUE);
    case SCAN_AFTER_VALUE:
      return byte == ',' && closer && move_to(self, *closer == '}' ? SCAN_KEY : SCAN_VALUE);
    default:
      return start_value(self, byte);
  }
}

bool json_scan(json_scanner *self, char byte) {
  if (json_scan_in_string(self)) return scan_string(self, byte);
  if (self->state == SCAN_WORD) {
    if (byte != *self->word) return false;
    self->word++;
    return move_to(self, *self->word ? SCAN_WORD : SCAN_AFTER_VALUE);
  }
  if (self->state >= SCAN_MINUS) {
    scan_state next = number_step(self->state, byte);
    if (next == SCAN_VALUE) return false;
    self->state = next;
    if (next != SCAN_AFTER_VALUE) return true;
  }
  return scan_structure(self, byte);
}

bool is_json(span text) {
  json_scanner scanner = {0};
  size_t at = 0;
  while (at < text.size && json_scan(&scanner, text.bytes[at])) at++;
  bool is_value = at == text.size && json_scan(&scanner, ' ') && json_scan_is_whole(&scanner);
  json_scanner_reset(&scanner);
  return is_value;
}
