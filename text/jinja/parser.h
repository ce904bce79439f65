// What the parsers of statements and of expressions share.
#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

typedef struct {
  workspace *work;
  const token *next;
  bool in_loop;
} parser;

// These take the text of a word or a sign.
bool token_is(const token *self, const char *text);
bool parser_accept(parser *parse, const char *text);
void parser_expect(parser *parse, const char *text);

// The next token, which must be a word, as a NODE_NAME.
node *parse_name(parser *parse);

node *make_node(parser *parse, node fields);

node *parse_expression(parser *parse);

// An expression without a trailing `if ... else ...`.
node *parse_unconditional(parser *parse);

// An item, or several with commas between them, which are a tuple.
node *parse_tuple(parser *parse, node *(*parse_item)(parser *));

// Up to and including `closer`. An item may be several nodes.
node *parse_items(parser *parse, const char *closer, node *(*parse_item)(parser *));

// What follows a `|`.
node *parse_filter(parser *parse, node *subject);
