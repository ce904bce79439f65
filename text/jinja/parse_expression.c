#include "text/jinja/parser.h"

bool token_is(const token *self, const char *text) {
  return (self->kind == TOKEN_WORD || self->kind == TOKEN_SIGN) &&
         string_is(*self->constant.text, text);
}

static const token *advance(parser *parse) {
  const token *taken = parse->next;
  parse->work->line = taken->line;
  if (taken->next) parse->next = taken->next;
  return taken;
}

bool parser_accept(parser *parse, const char *text) {
  return token_is(parse->next, text) && advance(parse);
}

static noreturn void reject_next(parser *parse, const char *expected) {
  const token *found = advance(parse);
  string text =
      found->constant.kind == VALUE_STRING ? *found->constant.text : own_string("a number");
  reject(parse->work, "\"%.*s\" is unexpected or not supported where %s should be",
         STRING_FORMAT(text), expected);
}

void parser_expect(parser *parse, const char *text) {
  if (!parser_accept(parse, text)) reject_next(parse, text);
}

node *make_node(parser *parse, node fields) {
  node *made = TAKE(parse->work, node, 1);
  *made = fields;
  made->line = parse->work->line;
  return made;
}

node *parse_name(parser *parse) {
  if (parse->next->kind != TOKEN_WORD) reject_next(parse, "a name");
  return make_node(parse, (node){NODE_NAME, .constant = advance(parse)->constant});
}

static node *make_constant(parser *parse, value constant) {
  return make_node(parse, (node){NODE_CONSTANT, .constant = constant});
}

node *parse_items(parser *parse, const char *closer, node *(*parse_item)(parser *)) {
  node *first = NULL;
  for (node **tail = &first; !token_is(parse->next, closer);) {
    for (*tail = parse_item(parse); *tail;) tail = &(*tail)->next;
    if (!parser_accept(parse, ",")) break;
  }
  parser_expect(parse, closer);
  return first;
}

static node *parse_entry(parser *parse) {
  node *key = parse_expression(parse);
  parser_expect(parse, ":");
  key->next = parse_expression(parse);
  return key;
}

static node *parse_argument(parser *parse) {
  value keyword = UNDEFINED_VALUE;
  if (parse->next->kind == TOKEN_WORD && token_is(parse->next->next, "=")) {
    keyword = advance(parse)->constant;
    advance(parse);
  }
  node *argument = parse_expression(parse);
  argument->keyword = keyword;
  return argument;
}

static node *parse_literal(parser *parse) {
  value constant = advance(parse)->constant;
  while (constant.kind == VALUE_STRING && parse->next->kind == TOKEN_LITERAL) {
    string more = need_string(parse->work, advance(parse)->constant);
    string joined = string_join(parse->work, *constant.text, more);
    joined.source = NULL;  // or rendering would extend it, and so change the template
    constant = string_value(parse->work, joined);
  }
  return make_constant(parse, constant);
}

static node *parse_primary(parser *parse) {
  if (parse->next->kind == TOKEN_LITERAL) return parse_literal(parse);
  if (parser_accept(parse, "true") || parser_accept(parse, "True")) {
    return make_constant(parse, BOOLEAN(true));
  }
  if (parser_accept(parse, "false") || parser_accept(parse, "False")) {
    return make_constant(parse, BOOLEAN(false));
  }
  if (parser_accept(parse, "none") || parser_accept(parse, "None")) {
    return make_constant(parse, NONE_VALUE);
  }
  if (parser_accept(parse, "[")) {
    return make_node(parse, (node){NODE_LIST, .items = parse_items(parse, "]", parse_expression)});
  }
  if (parser_accept(parse, "{")) {
    return make_node(parse, (node){NODE_DICT, .items = parse_items(parse, "}", parse_entry)});
  }
  if (!parser_accept(parse, "(")) return parse_name(parse);
  node *inner = token_is(parse->next, ")") ? make_node(parse, (node){.kind = NODE_TUPLE})
                                           : parse_tuple(parse, parse_expression);
  parser_expect(parse, ")");
  return inner;
}

static node *parse_bound(parser *parse) {
  bool is_missing = token_is(parse->next, ":") || token_is(parse->next, "]");
  return is_missing ? make_constant(parse, NONE_VALUE) : parse_expression(parse);
}

static node *parse_subscript(parser *parse, node *subject) {
  node *first = parse_bound(parse);
  node fields = {NODE_ITEM, .subject = subject, .operand = first};
  if (parser_accept(parse, ":")) {
    fields = (node){NODE_SLICE, .subject = subject, .items = first};
    first->next = parse_bound(parse);
    parser_accept(parse, ":");
    first->next->next = parse_bound(parse);
  }
  parser_expect(parse, "]");
  return make_node(parse, fields);
}

static node *parse_attribute(parser *parse, node *subject) {
  if (parse->next->constant.kind == VALUE_INTEGER) {
    return make_node(parse, (node){NODE_ITEM, .subject = subject, .operand = parse_literal(parse)});
  }
  value name = parse_name(parse)->constant;
  return make_node(parse, (node){NODE_ATTRIBUTE, .subject = subject, .constant = name});
}

static node *parse_postfix(parser *parse) {
  for (node *subject = parse_primary(parse);;) {
    if (parser_accept(parse, ".")) {
      subject = parse_attribute(parse, subject);
    } else if (parser_accept(parse, "[")) {
      subject = parse_subscript(parse, subject);
    } else if (parser_accept(parse, "(")) {
      node *arguments = parse_items(parse, ")", parse_argument);
      subject = make_node(parse, (node){NODE_CALL, .subject = subject, .items = arguments});
    } else {
      return subject;
    }
  }
}

node *parse_filter(parser *parse, node *subject) {
  node *filter = parse_name(parse);
  filter->kind = NODE_FILTER;
  filter->subject = subject;
  if (parser_accept(parse, "(")) filter->items = parse_items(parse, ")", parse_argument);
  return filter;
}

static node *negate_if(parser *parse, bool negated, node *subject) {
  return negated ? make_node(parse, (node){NODE_NOT, .subject = subject}) : subject;
}

// A test's one argument needs no parentheses.
static node *parse_test(parser *parse, node *subject) {
  bool negated = parser_accept(parse, "not");
  node *test = parse_filter(parse, subject);
  test->kind = NODE_TEST;
  const token *next = parse->next;
  bool is_operand = next->kind == TOKEN_WORD && !token_is(next, "else") && !token_is(next, "or") &&
                    !token_is(next, "and");
  if (!test->items &&
      (is_operand || next->kind == TOKEN_LITERAL || token_is(next, "[") || token_is(next, "{"))) {
    test->items = parse_postfix(parse);
  }
  return negate_if(parse, negated, test);
}

static node *parse_unary(parser *parse) {
  bool negative = parser_accept(parse, "-");
  node *subject = parse_postfix(parse);
  if (negative) {
    subject =
        make_node(parse, (node){NODE_OPERATION, .operation = OPERATION_SUBTRACT,
                                .subject = make_constant(parse, INTEGER(0)), .operand = subject});
  }
  for (;;) {
    if (parser_accept(parse, "|")) {
      subject = parse_filter(parse, subject);
    } else if (parser_accept(parse, "is")) {
      subject = parse_test(parse, subject);
    } else {
      return subject;
    }
  }
}

// From the loosest to the tightest.
enum {
  LEVEL_OR,
  LEVEL_AND,
  LEVEL_NOT,
  LEVEL_COMPARE,
  LEVEL_SUM,
  LEVEL_JOIN,
  LEVEL_PRODUCT,
  LEVELS
};

typedef struct {
  const char *sign;
  int level;
  node_kind kind;
  operation operation;
} infix;

static const infix infixes[] = {
    {"or", LEVEL_OR, .kind = NODE_OR},
    {"and", LEVEL_AND, .kind = NODE_AND},
    {"==", LEVEL_COMPARE, NODE_OPERATION, OPERATION_EQUAL},
    {"!=", LEVEL_COMPARE, NODE_OPERATION, OPERATION_UNEQUAL},
    {"<", LEVEL_COMPARE, NODE_OPERATION, OPERATION_LESS},
    {"<=", LEVEL_COMPARE, NODE_OPERATION, OPERATION_AT_MOST},
    {">", LEVEL_COMPARE, NODE_OPERATION, OPERATION_MORE},
    {">=", LEVEL_COMPARE, NODE_OPERATION, OPERATION_AT_LEAST},
    {"in", LEVEL_COMPARE, NODE_OPERATION, OPERATION_IN},
    {"+", LEVEL_SUM, NODE_OPERATION, OPERATION_ADD},
    {"-", LEVEL_SUM, NODE_OPERATION, OPERATION_SUBTRACT},
    {"~", LEVEL_JOIN, NODE_OPERATION, OPERATION_JOIN},
    {"*", LEVEL_PRODUCT, NODE_OPERATION, OPERATION_MULTIPLY},
    {"/", LEVEL_PRODUCT, NODE_OPERATION, OPERATION_DIVIDE},
    {"//", LEVEL_PRODUCT, NODE_OPERATION, OPERATION_FLOOR_DIVIDE},
    {"%", LEVEL_PRODUCT, NODE_OPERATION, OPERATION_REMAINDER},
};

static const infix *accept_infix(parser *parse, int level) {
  for (size_t i = 0; i < COUNT_OF(infixes); i++) {
    if (infixes[i].level == level && parser_accept(parse, infixes[i].sign)) return &infixes[i];
  }
  return NULL;
}

static node *parse_level(parser *parse, int level);

static node *parse_infixes(parser *parse, int level) {
  node *left = parse_level(parse, level + 1);
  for (bool is_first = true;; is_first = false) {
    bool negated = level == LEVEL_COMPARE && token_is(parse->next, "not") &&
                   token_is(parse->next->next, "in") && advance(parse);
    const infix *found = accept_infix(parse, level);
    if (!found) return left;
    if (level == LEVEL_COMPARE && !is_first) {
      reject(parse->work, "a chain of comparisons is not supported");
    }
    node fields = {found->kind, .operation = found->operation, .subject = left};
    fields.operand = parse_level(parse, level + 1);
    left = negate_if(parse, negated, make_node(parse, fields));
  }
}

static node *parse_level(parser *parse, int level) {
  descend(parse->work);
  node *parsed = level == LEVELS ? parse_unary(parse)
                 : level == LEVEL_NOT && parser_accept(parse, "not")
                     ? negate_if(parse, true, parse_level(parse, LEVEL_NOT))
                     : parse_infixes(parse, level);
  ascend(parse->work);
  return parsed;
}

node *parse_unconditional(parser *parse) {
  return parse_level(parse, LEVEL_OR);
}

node *parse_expression(parser *parse) {
  descend(parse->work);
  node *subject = parse_unconditional(parse);
  while (parser_accept(parse, "if")) {
    node fields = {NODE_CHOICE, .subject = subject, .condition = parse_unconditional(parse)};
    fields.otherwise = parser_accept(parse, "else") ? parse_expression(parse)
                                                    : make_constant(parse, UNDEFINED_VALUE);
    subject = make_node(parse, fields);
  }
  ascend(parse->work);
  return subject;
}

node *parse_tuple(parser *parse, node *(*parse_item)(parser *)) {
  node *first = parse_item(parse), *last = first;
  if (!token_is(parse->next, ",")) return first;
  while (parser_accept(parse, ",") && !token_is(parse->next, ")")) {
    last->next = parse_item(parse);
    last = last->next;
  }
  return make_node(parse, (node){NODE_TUPLE, .items = first});
}
