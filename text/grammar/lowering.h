// Shared by the files that lower schemas to expressions.
//
// A value must satisfy a list of schemas at once, which is how sibling keywords, allOf and $ref all
// work. anyOf and oneOf are first distributed over that list, so the functions for each type see
// only plain rules: schemas without branches.
#pragma once

#include "text/grammar/characters.h"
#include "text/grammar/json_values.h"

typedef enum {
  STRING_VALUE,
  STRING_KEY,
  STRING_TAGGED_KEY,
  STRING_TAGGED_VALUE,
  STRING_ROLES
} string_role;

typedef struct {
  spelling how;
  expr content;  // all that can stand between the quotes
  expr quote;
} string_form;

typedef struct {
  schema_document *document;
  expr_pool *pool;
  const notation *notation;
  string_form strings[STRING_ROLES];
  expr space, comma;  // the comma with its space
  uint32_t serial;    // keeps this document's entries apart in the pool's memo table
} lowering;

// Where a value stands.
typedef struct {
  value_types types;
  string_role role;
  int levels;  // how many arrays and objects may still open
} place;

static inline place place_within(place outer) {
  return (place){ANY_TYPE, STRING_VALUE, outer.levels - 1};
}

static inline void narrow_count(count_range *range, count_range other) {
  if (other.min > range->min) range->min = other.min;
  if (other.max < range->max) range->max = other.max;
}

// The values that satisfy all of `schemas`, which may have branches.
expr lower(lowering *self, const schema_list *schemas, place where);

// Adds the schema and, recursively, its `all_of` and the negation of its `negated`. Branches are
// not expanded.
void add_conjuncts(lowering *self, schema_list *rules, schema *added);

// These take plain rules.
expr lower_scalars(lowering *self, const schema_list *rules, place where);
expr lower_array(lowering *self, const schema_list *rules, place where);
expr lower_object(lowering *with, const schema_list *rules, place where);

// Whether two "enum" or "const" among the rules have no value in common.
bool lacks_values(lowering *self, const schema_list *rules);

// The same for the rules of any required property, as when two branches of a discriminated union
// give their tag different values.
bool has_clashing_tags(lowering *self, const schema_list *rules);
