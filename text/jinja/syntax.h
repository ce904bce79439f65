// A template as a tree. The parser builds it in a workspace, and rendering only reads it.
#pragma once

#include "text/jinja/value.h"

// Each comment names the fields in use. Lists of nodes are linked by `next`.
typedef enum {
  NODE_CONSTANT,   // constant
  NODE_NAME,       // constant
  NODE_LIST,       // [items]
  NODE_TUPLE,      // (items)
  NODE_DICT,       // {items}, which are keys and values in turn
  NODE_ATTRIBUTE,  // subject.constant
  NODE_ITEM,       // subject[operand]
  NODE_SLICE,      // subject[three items]
  NODE_CALL,       // subject(items)
  NODE_FILTER,     // subject | constant(items)
  NODE_TEST,       // subject is constant(items)
  NODE_NOT,        // not subject
  NODE_AND,        // subject and operand
  NODE_OR,         // subject or operand
  NODE_OPERATION,  // subject operation operand
  NODE_CHOICE,     // subject if condition else otherwise

  NODE_PRINT,    // {{ subject }}
  NODE_IF,       // if condition: body, else: otherwise
  NODE_FOR,      // for operand in subject if condition: body, else: otherwise
  NODE_SET,      // set operand = subject
  NODE_CAPTURE,  // the text of body, as an expression
  NODE_MACRO,    // macro constant(items, each a name whose subject is its default): body
  NODE_BREAK,
  NODE_CONTINUE,
} node_kind;

typedef enum {
  OPERATION_EQUAL,
  OPERATION_UNEQUAL,
  OPERATION_LESS,
  OPERATION_AT_MOST,
  OPERATION_MORE,
  OPERATION_AT_LEAST,
  OPERATION_IN,
  OPERATION_ADD,
  OPERATION_SUBTRACT,
  OPERATION_JOIN,
  OPERATION_MULTIPLY,
  OPERATION_DIVIDE,
  OPERATION_FLOOR_DIVIDE,
  OPERATION_REMAINDER,
} operation;

typedef struct node {
  node_kind kind;
  int line;
  operation operation;
  value constant;
  value keyword;  // of an argument that has one
  struct node *subject, *operand, *condition, *items, *body, *otherwise, *next;
} node;

struct jinja_template {
  workspace memory;
  node *body;
};
