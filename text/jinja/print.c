#include "text/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "text/jinja/builtins.h"

// Python's `repr` is JSON in another style, so one printer serves both.
typedef struct {
  workspace *work;
  writer *out;
  const json_style *style;
  bool is_json;
  int level;
} printer;

static void put(const printer *print, const char *text) {
  write_own(print->work, print->out, text);
}

// The fewest digits that read back as the same number.
static void print_real(const printer *print, double number) {
  if (!isfinite(number)) reject(print->work, "a float is not finite");
  char text[48];
  int decimals = 0;
  for (; snprintf(text, sizeof text, "%.*e", decimals, number), strtod(text, NULL) != number;) {
    decimals++;
  }
  spend(print->work, 16 * (size_t)decimals);
  int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
  if (exponent >= -4 && exponent < 16) {
    snprintf(text, sizeof text, "%.*f", decimals > exponent ? decimals - exponent : 1, number);
  }
  put(print, text);
}

static bool is_printable(int32_t code_point) {
  utf8proc_category_t kind = utf8proc_category(code_point);
  return code_point == ' ' || (kind != UTF8PROC_CATEGORY_CN && kind < UTF8PROC_CATEGORY_ZS);
}

// Returns false if the character stands for itself.
static bool escape(const printer *print, int32_t code, char quote, char out[static 16]) {
  const char *plain = print->is_json ? "\\\n\r\t\b\f" : "\\\n\r\t";
  const char *found = code > 0 && code < 0x80 ? strchr(plain, code) : NULL;
  if (found || code == quote) return sprintf(out, "\\%c", found ? "\\nrtbf"[found - plain] : quote);
  if (!print->is_json) {
    if (is_printable(code)) return false;
    if (code < 0x100) return sprintf(out, "\\x%02x", code);
    return code < 0x10000 ? sprintf(out, "\\u%04x", code) : sprintf(out, "\\U%08x", code);
  }
  if (code >= ' ' && (code < 0x7F || !print->style->ascii_only)) return false;
  if (code < 0x10000) return sprintf(out, "\\u%04x", code);
  return sprintf(out, "\\u%04x\\u%04x", (uint16_t)(0xD7C0 + (code >> 10)), 0xDC00 + (code & 0x3FF));
}

static void print_quoted(const printer *print, string text) {
  bool doubled = print->is_json ||
                 (memchr(text.bytes, '\'', text.size) && !memchr(text.bytes, '"', text.size));
  const char *quote = doubled ? "\"" : "'";
  spend(print->work, text.size / 2);
  put(print, quote);
  size_t done = 0;
  for (size_t at = 0; at < text.size;) {
    span character = character_at(span_of_string(text), at);
    char escaped[16];
    if (escape(print, code_point_of(character), *quote, escaped)) {
      write_string(print->work, print->out, string_slice(text, done, at));
      write_like(print->work, print->out, escaped, string_character(text, at));
      done = at + character.size;
    }
    at += character.size;
  }
  write_string(print->work, print->out, string_slice(text, done, text.size));
  put(print, quote);
}

static void break_line(const printer *print) {
  if (!print->style->indent) return;
  put(print, "\n");
  spend(print->work, print->level);
  for (int i = 0; i < print->level; i++)
    write_string(print->work, print->out, *print->style->indent);
}

static void print_value(printer *print, value self);

static void print_entry(printer *print, value key, value item) {
  bool needs_quotes = print->is_json && key.kind != VALUE_STRING;
  if (needs_quotes && !is_number(key)) reject_value(print->work, key, "be a key in JSON");
  if (needs_quotes) put(print, "\"");
  print_value(print, key);
  if (needs_quotes) put(print, "\"");
  write_string(print->work, print->out, print->style->colon);
  print_value(print, item);
}

static void print_collection(printer *print, value self) {
  bool is_dict = self.kind == VALUE_DICT, is_tuple = self.kind == VALUE_TUPLE && !print->is_json;
  const collection *items = self.items;
  const size_t *order = is_dict && print->style->sort_keys
                            ? sorted_order(print->work, items->keys, items->count)
                            : NULL;
  put(print, is_dict ? "{" : is_tuple ? "(" : "[");
  print->level++;
  for (size_t i = 0; i < items->count; i++) {
    size_t at = order ? order[i] : i;
    if (i) write_string(print->work, print->out, print->style->comma);
    break_line(print);
    if (is_dict) {
      print_entry(print, items->keys[at], items->values[at]);
    } else {
      print_value(print, items->values[at]);
    }
  }
  print->level--;
  if (items->count) break_line(print);
  put(print, is_dict ? "}" : !is_tuple ? "]" : items->count == 1 ? ",)" : ")");
}

static void print_value(printer *print, value self) {
  static const char *const words[2][3] = {{"False", "True", "None"}, {"false", "true", "null"}};
  descend(print->work);
  if (self.kind == VALUE_NONE || self.kind == VALUE_BOOLEAN) {
    put(print, words[print->is_json][self.kind == VALUE_NONE ? 2 : self.integer]);
  } else if (self.kind == VALUE_INTEGER) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, self.integer);
    put(print, digits);
  } else if (self.kind == VALUE_REAL) {
    print_real(print, self.real);
  } else if (self.kind == VALUE_STRING) {
    print_quoted(print, *self.text);
  } else if (is_list(self) || self.kind == VALUE_DICT ||
             (self.kind == VALUE_GENERATOR && print->work->forgives)) {
    print_collection(print, self);
  } else {
    reject_value(print->work, self, "be printed");
  }
  ascend(print->work);
}

void write_value(workspace *work, writer *out, value self) {
  if (self.kind == VALUE_STRING) {
    write_string(work, out, *self.text);
  } else if (self.kind != VALUE_UNDEFINED) {
    json_style style = {.comma = own_string(", "), .colon = own_string(": ")};
    print_value(&(printer){work, out, .style = &style}, self);
  }
}

string to_string(workspace *work, value self) {
  if (self.kind == VALUE_STRING) return *self.text;
  writer out = {0};
  write_value(work, &out, self);
  return written(&out);
}

void write_json(workspace *work, writer *out, value self, const json_style *style) {
  print_value(&(printer){work, out, style, .is_json = true}, self);
}
