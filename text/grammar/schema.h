// A JSON Schema, parsed into a graph of simple rules.
//
// Each keyword is enforced, ignored as a known annotation, or refused. References, conditions and
// dependencies are rewritten as conjunctions, branches and negations. Errors set the pool's fault.
#pragma once

#include "base/map.h"
#include "text/grammar/json_number.h"
#include "text/value_types.h"

typedef struct {
  int32_t min, max;
} count_range;

typedef struct schema schema;
typedef ARRAY(schema *) schema_list;

typedef struct {
  span name;  // or a pattern for names
  schema *value;
} schema_member;

// A value must satisfy every rule that applies to its type. A zeroed pointer or span is no rule.
struct schema {
  value_types types;
  // Sets of scalars, as JSON objects. The key for a string is a quotation mark followed by its
  // bytes, and that for any other value is its JSON text.
  json_t *values, *excluded_values;

  number_bound min, max;
  divisor multiple_of;

  count_range length;
  span pattern, excluded_pattern;
  const char *format;  // as a pattern

  count_range item_count;
  schema_list prefix_items;
  schema *other_items;
  bool has_unique_items;

  count_range key_count;
  ARRAY(schema_member) properties, pattern_properties;
  map properties_by_name;
  ARRAY(span) required;
  schema *other_properties, *property_names;
  bool lists_properties;  // so a reply has no others, unless `other_properties` is set

  schema_list all_of, branches;
  bool is_one_of;  // only one of the branches may match. A schema with branches has no other rule.
  schema *negated;
  bool only_includes;  // it has no rule but `all_of` and `negated`

  bool is_relaxed;  // it allows more than its source does
  const json_t *source;
  schema *negation;  // once it is known
  int height;        // of its conjunctions, branches and negations, once it is known
};

// Owns its schemas, and borrows their JSON. Starts zeroed, except for `pool` and `may_relax`.
typedef struct {
  expr_pool *pool;
  bool may_relax;  // what cannot be enforced is left out, and not refused
  schema_list all;
} schema_document;

void schema_document_deinit(schema_document *document);

// Adds a schema that allows any value of those types.
schema *schema_add(schema_document *document, value_types types);
schema *schema_add_not(schema_document *document, schema *negated);
void schema_add_property(schema *self, span name, schema *value);

// Replaces `*self` by `bound` if that is tighter. `sign` is 1 for a minimum, and -1 for a maximum.
void tighten_bound(number_bound *self, number_bound bound, int sign);
long double number_of(const json_t *value);

// Sets the pool's fault, unless `may_relax` is set. The message is the keyword and then `why`.
void schema_refuse(schema_document *document, const char *keyword, const char *why);

schema *schema_read(schema_document *document, const json_t *root);

// The schema that allows exactly the values that `self` rejects.
schema *schema_negation(schema_document *document, schema *self);
