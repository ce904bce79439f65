// A template's values, which behave as Python's do. They live in a workspace.
#pragma once

#include <jansson.h>

#include "text/jinja/marked.h"

typedef enum {
  VALUE_UNDEFINED,
  VALUE_NONE,
  VALUE_BOOLEAN,
  VALUE_INTEGER,
  VALUE_REAL,
  VALUE_STRING,
  VALUE_LIST,
  VALUE_TUPLE,
  VALUE_GENERATOR,  // from `map` and the like: a list that has no length and is always true
  VALUE_DICT,
  VALUE_NAMESPACE,  // the only one that can be assigned to
  VALUE_LOOP,
  VALUE_MACRO,
  VALUE_BUILTIN,
} value_kind;

typedef struct collection collection;

typedef struct {
  value_kind kind;
  bool is_member;  // if undefined: it is a missing attribute or item, not a missing variable
  union {
    int64_t integer;  // a boolean's too
    double real;
    const string *text;  // also an undefined value's name, or NULL
    collection *items;
    const struct loop_state *loop;
    const struct macro *macro;
    const struct bound_builtin *builtin;
  };
} value;

// Starts zeroed.
struct collection {
  value *values;
  value *keys;  // NULL in a list
  size_t count, capacity;
};

typedef struct loop_state {
  const collection *items;
  size_t index;
} loop_state;

#define UNDEFINED_VALUE ((value){.kind = VALUE_UNDEFINED})
#define NONE_VALUE ((value){.kind = VALUE_NONE})
#define BOOLEAN(truth) ((value){VALUE_BOOLEAN, .integer = (bool)(truth)})
#define INTEGER(number) ((value){VALUE_INTEGER, .integer = (int64_t)(number)})
#define REAL(number) ((value){VALUE_REAL, .real = (number)})

value string_value(workspace *work, string text);
value new_collection(workspace *work, value_kind kind);
value value_from_json(workspace *work, json_t *json, bool foreign);

void list_add(workspace *work, collection *list, value item);
void dict_set(workspace *work, collection *dict, value key, value item);
value *dict_find(workspace *work, const collection *dict, value key);  // or NULL
value dict_pairs(workspace *work, const collection *dict, value_kind kind);

static inline bool is_whole(value self) {
  return self.kind == VALUE_BOOLEAN || self.kind == VALUE_INTEGER;
}

static inline bool is_number(value self) {
  return is_whole(self) || self.kind == VALUE_REAL;
}

static inline bool is_list(value self) {
  return self.kind == VALUE_LIST || self.kind == VALUE_TUPLE;
}

// Whether an optional argument has a value.
static inline bool is_given(value self) {
  return self.kind > VALUE_NONE;
}

static inline double real_of(value number) {
  return is_whole(number) ? (double)number.integer : number.real;
}

// Rejects the template, saying that `self` "cannot `action`".
noreturn void reject_value(workspace *work, value self, const char *action);
string need_string(workspace *work, value self);
int64_t need_integer(workspace *work, value self);

bool is_true(value self);
bool values_equal(workspace *work, value left, value right);
int values_compare(workspace *work, value left, value right);
size_t value_length(workspace *work, value self);

// What a loop over the value visits.
const collection *items_of(workspace *work, value self);
