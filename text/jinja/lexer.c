#include "text/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <utf8proc.h>

#include "base/byte_order_mark.h"

typedef struct {
  workspace *work;
  const char *start, *at;  // of text that ends in a NUL
  const char *counted;     // the lines before here are in `work->line`
  token **tail;
  int open_brackets;
} lexer;

// Python reads every kind of line ending as "\n", and Jinja drops the last.
static const char *plain_copy(workspace *work, span source) {
  if (memchr(source.bytes, '\0', source.size)) reject(work, "the template holds a NUL");
  char *copy = TAKE(work, char, source.size + 1), *end = copy;
  size_t at = byte_order_mark_bytes(source.bytes, source.size);
  for (char before = 0; at < source.size; before = source.bytes[at++]) {
    char byte = source.bytes[at];
    if (byte != '\n' || before != '\r') *end++ = byte == '\r' ? '\n' : byte;
  }
  if (end > copy && end[-1] == '\n') end[-1] = '\0';
  return copy;
}

static void count_lines(lexer *lex) {
  for (; lex->counted < lex->at; lex->counted++) lex->work->line += *lex->counted == '\n';
}

static void add(lexer *lex, token_kind kind, value constant) {
  token *added = *lex->tail = TAKE(lex->work, token, 1);
  *added = (token){kind, lex->work->line, constant, NULL};
  lex->tail = &added->next;
}

static void add_next(lexer *lex, token_kind kind, size_t size) {
  add(lex, kind, string_value(lex->work, (string){lex->at, .size = size}));
  lex->at += size;
}

static void skip_space(lexer *lex) {
  for (span next; *lex->at; lex->at += next.size) {
    next = character_at((span){lex->at, 4}, 0);
    if (!is_space(code_point_of(next))) break;
  }
}

static bool comes_next(const lexer *lex, const char *text) {
  return strncmp(lex->at, text, strlen(text)) == 0;
}

static int32_t read_digits(lexer *lex, int base, size_t least, size_t most) {
  char digits[9] = "";
  size_t count =
      strspn(strncat(digits, lex->at, most), base == 8 ? "01234567" : "0123456789abcdefABCDEF");
  long code = strtol(digits, NULL, base);
  if (count < least || code > 0x10FFFF || !utf8proc_codepoint_valid((int32_t)code)) {
    reject(lex->work, "a string has an escape that is no character");
  }
  lex->at += count;
  return (int32_t)code;
}

// Reads what follows a backslash. Returns its code point, or -1 for an escaped line break.
static int32_t read_escape(lexer *lex) {
  static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
  char letter = *lex->at;
  if (letter == 'N') reject(lex->work, "the escape \\N is not supported");
  if (letter >= '0' && letter <= '7') return read_digits(lex, 8, 1, 3);
  if (!letter || (!strchr(letters, letter) && !strchr("\nxuU", letter))) return '\\';
  lex->at++;
  if (letter == '\n') return -1;
  if (strchr(letters, letter)) return meanings[strchr(letters, letter) - letters];
  size_t count = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
  return read_digits(lex, 16, count, count);
}

static void lex_string(lexer *lex) {
  const char stops[] = {*lex->at++, '\\', '\0'};
  writer text = {0};
  for (;;) {
    size_t size = strcspn(lex->at, stops);
    write_string(lex->work, &text, (string){lex->at, .size = size});
    lex->at += size;
    if (!*lex->at) reject(lex->work, "a string is not closed");
    if (*lex->at++ != '\\') break;
    int32_t code = read_escape(lex);
    if (code >= 0) write_code_point(lex->work, &text, code, own_string(""));
  }
  add(lex, TOKEN_LITERAL, string_value(lex->work, written(&text)));
}

static void lex_number(lexer *lex) {
  char *end;
  errno = 0;
  value number = INTEGER(strtoll(lex->at, &end, 10));
  bool is_index = lex->at[-1] == '.';  // as in `pair.0.1`
  if (!is_index && ((*end == '.' && isdigit(end[1])) || tolower(*end) == 'e')) {
    number = REAL(strtod(lex->at, &end));
  }
  if (errno || isalpha((uint8_t)*end) || *end == '_') {
    reject(lex->work, "the number at \"%.12s\" is not supported", lex->at);
  }
  lex->at = end;
  add(lex, TOKEN_LITERAL, number);
}

static void lex_sign(lexer *lex) {
  static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**"};
  for (size_t i = 0; i < COUNT_OF(pairs); i++) {
    if (!comes_next(lex, pairs[i])) continue;
    add_next(lex, TOKEN_SIGN, 2);
    return;
  }
  if (!*lex->at) reject(lex->work, "a tag is not closed");
  if (!strchr("+-*/%~<>=.,:|()[]{}", *lex->at)) {
    reject(lex->work, "\"%.*s\" is unexpected", SPAN_FORMAT(character_at((span){lex->at, 4}, 0)));
  }
  lex->open_brackets += (strchr("([{", *lex->at) != NULL) - (strchr(")]}", *lex->at) != NULL);
  add_next(lex, TOKEN_SIGN, 1);
}

static void lex_token(lexer *lex) {
  size_t size = 0;
  while (isalnum((uint8_t)lex->at[size]) || lex->at[size] == '_') size++;
  if (isdigit((uint8_t)*lex->at)) {
    lex_number(lex);
  } else if (size) {
    add_next(lex, TOKEN_WORD, size);
  } else if (*lex->at == '"' || *lex->at == '\'') {
    lex_string(lex);
  } else {
    lex_sign(lex);
  }
}

static void trim_after_tag(lexer *lex, char sign, bool is_block) {
  if (sign == '-') skip_space(lex);
  if (sign != '+' && is_block && *lex->at == '\n') lex->at++;
}

static void lex_tag(lexer *lex, bool is_block) {
  const char *closer = is_block ? "%}" : "}}";
  for (;; lex_token(lex)) {
    skip_space(lex);
    count_lines(lex);
    char sign = *lex->at == '-' || (is_block && *lex->at == '+') ? *lex->at : '\0';
    if (lex->open_brackets > 0 || strncmp(lex->at + !!sign, closer, 2) != 0) continue;
    lex->at += !!sign;
    add_next(lex, TOKEN_SIGN, 2);
    trim_after_tag(lex, sign, is_block);
    return;
  }
}

static void skip_comment(lexer *lex) {
  const char *end = strstr(lex->at, "#}");
  if (!end) reject(lex->work, "a comment is not closed");
  char sign = end > lex->at ? end[-1] : '\0';
  lex->at = end + 2;
  trim_after_tag(lex, sign, true);
}

static string trim_before_tag(lexer *lex, string text, const char *tag) {
  if (!*tag || tag[2] == '+' || (tag[2] != '-' && tag[1] == '{')) return text;
  string stripped = string_strip(lex->work, text, NULL, RIGHT_END);
  if (tag[2] == '-') return stripped;
  // A block that is alone at the start of its line loses its indent.
  const char *newline = memrchr(text.bytes + stripped.size, '\n', text.size - stripped.size);
  if (newline) return string_slice(text, 0, newline + 1 - text.bytes);
  bool starts_line = text.bytes == lex->start || text.bytes[-1] == '\n';
  return starts_line && !stripped.size ? stripped : text;
}

const token *lex_template(workspace *work, span source) {
  token *first = NULL;
  work->line = 1;
  const char *start = plain_copy(work, source);
  lexer lex = {work, start, start, start, .tail = &first};
  while (*lex.at) {
    const char *tag = lex.at;
    while (*tag && (tag[0] != '{' || !tag[1] || !strchr("{%#", tag[1]))) tag++;
    string text = trim_before_tag(&lex, (string){lex.at, .size = tag - lex.at}, tag);
    if (text.size) add(&lex, TOKEN_TEXT, string_value(work, text));
    lex.at = tag;
    count_lines(&lex);
    if (!*tag) break;
    if (tag[1] != '#') add_next(&lex, TOKEN_SIGN, 2);
    lex.at = tag + 2 + (tag[2] == '-' || tag[2] == '+');
    if (tag[1] == '#') {
      skip_comment(&lex);
    } else {
      lex_tag(&lex, tag[1] == '%');
    }
  }
  add(&lex, TOKEN_END, string_value(work, own_string("the end of the template")));
  return first;
}
