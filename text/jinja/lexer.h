// Cuts a template into tokens, applying `trim_blocks`, `lstrip_blocks` and the "-" and "+" that
// control white space in tags.
#pragma once

#include "text/jinja/value.h"

typedef enum {
  TOKEN_TEXT,  // between tags
  TOKEN_WORD,
  TOKEN_LITERAL,
  TOKEN_SIGN,  // an operator, a bracket, or "{{", "}}", "{%" or "%}"
  TOKEN_END,
} token_kind;

typedef struct token {
  token_kind kind;
  int line;
  value constant;  // the token's text, or the value of a number
  struct token *next;
} token;

// A list that ends with TOKEN_END. It keeps no pointer to `source`, which is valid UTF-8.
const token *lex_template(workspace *work, span source);
