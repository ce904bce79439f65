#include "text/jinja/jinja.h"
#include "text/jinja/parser.h"

enum { SOURCE_LIMIT_BYTES = 1 << 20 };

static node *parse_body(parser *parse);

// The rest of an opening tag, then the body, then the start of the tag that ends it.
static node *parse_block(parser *parse) {
  parser_expect(parse, "%}");
  node *body = parse_body(parse);
  parser_expect(parse, "{%");
  return body;
}

// A body whose text is captured is a function, so it cannot break out of a loop around it.
static node *parse_capture(parser *parse, const char *closer) {
  bool in_loop = parse->in_loop;
  parse->in_loop = false;
  node *capture = make_node(parse, (node){NODE_CAPTURE, .body = parse_block(parse)});
  parse->in_loop = in_loop;
  parser_expect(parse, closer);
  return capture;
}

static node *parse_if(parser *parse) {
  descend(parse->work);
  node *self = make_node(parse, (node){NODE_IF, .condition = parse_expression(parse)});
  self->body = parse_block(parse);
  if (parser_accept(parse, "elif")) {
    self->otherwise = parse_if(parse);
  } else {
    if (parser_accept(parse, "else")) self->otherwise = parse_block(parse);
    parser_expect(parse, "endif");
  }
  ascend(parse->work);
  return self;
}

static node *parse_target(parser *parse) {
  if (!parser_accept(parse, "(")) return parse_name(parse);
  node *names = parse_tuple(parse, parse_name);
  parser_expect(parse, ")");
  return names;
}

static node *parse_for(parser *parse) {
  node *self = make_node(parse, (node){NODE_FOR, .operand = parse_tuple(parse, parse_target)});
  parser_expect(parse, "in");
  self->subject = parse_tuple(parse, parse_unconditional);
  if (parser_accept(parse, "if")) self->condition = parse_expression(parse);
  bool in_loop = parse->in_loop;
  parse->in_loop = true;
  self->body = parse_block(parse);
  parse->in_loop = in_loop;
  if (parser_accept(parse, "else")) self->otherwise = parse_block(parse);
  parser_expect(parse, "endfor");
  return self;
}

// A block's text, after the filters that its tag may list.
static node *parse_filtered_block(parser *parse, bool has_filter, const char *closer) {
  node *block = make_node(parse, (node){0}), *result = block;
  for (; has_filter; has_filter = parser_accept(parse, "|")) result = parse_filter(parse, result);
  *block = *parse_capture(parse, closer);
  return result;
}

static node *parse_set(parser *parse) {
  node *target = parse_tuple(parse, parse_target);
  if (parser_accept(parse, ".")) {
    value name = parse_name(parse)->constant;
    target = make_node(parse, (node){NODE_ATTRIBUTE, .subject = target, .constant = name});
  }
  node *self = make_node(parse, (node){NODE_SET, .operand = target});
  self->subject = parser_accept(parse, "=")
                      ? parse_tuple(parse, parse_expression)
                      : parse_filtered_block(parse, parser_accept(parse, "|"), "endset");
  return self;
}

static node *parse_parameter(parser *parse) {
  node *name = parse_name(parse);
  if (parser_accept(parse, "=")) name->subject = parse_expression(parse);
  return name;
}

static node *parse_macro(parser *parse) {
  node *self = parse_name(parse);
  self->kind = NODE_MACRO;
  parser_expect(parse, "(");
  self->items = parse_items(parse, ")", parse_parameter);
  self->body = parse_capture(parse, "endmacro");
  return self;
}

static node *make_print(parser *parse, node *subject) {
  return make_node(parse, (node){NODE_PRINT, .subject = subject});
}

static node *parse_statement(parser *parse) {
  if (parser_accept(parse, "if")) return parse_if(parse);
  if (parser_accept(parse, "for")) return parse_for(parse);
  if (parser_accept(parse, "set")) return parse_set(parse);
  if (parser_accept(parse, "macro")) return parse_macro(parse);
  if (parser_accept(parse, "filter")) {
    return make_print(parse, parse_filtered_block(parse, true, "endfilter"));
  }
  if (parser_accept(parse, "generation")) {  // marks what a model is trained on
    return make_print(parse, parse_capture(parse, "endgeneration"));
  }
  if (parse->in_loop && parser_accept(parse, "break")) {
    return make_node(parse, (node){.kind = NODE_BREAK});
  }
  if (parse->in_loop && parser_accept(parse, "continue")) {
    return make_node(parse, (node){.kind = NODE_CONTINUE});
  }
  string name = *parse_name(parse)->constant.text;
  reject(parse->work, "the tag \"%.*s\" is not supported here", STRING_FORMAT(name));
}

static node *parse_piece(parser *parse) {
  const token *first = parse->next;
  parse->next = first->next;
  if (first->kind == TOKEN_TEXT) {
    return make_print(parse, make_node(parse, (node){NODE_CONSTANT, .constant = first->constant}));
  }
  bool prints = token_is(first, "{{");
  node *piece =
      prints ? make_print(parse, parse_tuple(parse, parse_expression)) : parse_statement(parse);
  parser_expect(parse, prints ? "}}" : "%}");
  return piece;
}

static bool ends_body(const token *next) {
  static const char *const closers[] = {"elif",   "else",     "endif",     "endfor",
                                        "endset", "endmacro", "endfilter", "endgeneration"};
  for (size_t i = 0; i < COUNT_OF(closers) && token_is(next, "{%"); i++) {
    if (token_is(next->next, closers[i])) return true;
  }
  return next->kind == TOKEN_END;
}

static node *parse_body(parser *parse) {
  descend(parse->work);
  node *first = NULL;
  for (node **tail = &first; !ends_body(parse->next); tail = &(*tail)->next) {
    *tail = parse_piece(parse);
  }
  ascend(parse->work);
  return first;
}

typedef struct {
  jinja_template *made;
  span source;
} parse_task;

static void parse_template(void *context) {
  parse_task *task = context;
  parser parse = {.work = &task->made->memory};
  parse.next = lex_template(parse.work, task->source);
  task->made->body = parse_body(&parse);
  if (parser_accept(&parse, "{%")) parse_statement(&parse);  // rejects the stray closer
}

status jinja_parse(span source, jinja_template **out) {
  if (source.size > SOURCE_LIMIT_BYTES) {
    return failure(STATUS_INVALID_ARGUMENT, "it is longer than %d bytes", SOURCE_LIMIT_BYTES);
  }
  TRY(utf8_check(source));
  parse_task task = {NEW(jinja_template), source};
  status result = workspace_run(&task.made->memory, parse_template, &task);
  if (result.code == STATUS_OK) {
    *out = task.made;
  } else {
    jinja_destroy(task.made);
  }
  return result;
}

void jinja_destroy(jinja_template *self) {
  if (!self) return;
  workspace_deinit(&self->memory);
  free(self);
}
