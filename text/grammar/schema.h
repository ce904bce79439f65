// A JSON Schema, read into a graph of plain rules.
//
// A keyword is enforced, or is a known annotation, or is refused. References, conditions and
// dependencies are rewritten as conjunctions, branches and negations. Faults go to the pool.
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

// A value must keep every rule that applies to its type. A zeroed pointer or span is no rule.
struct schema {
  value_types types;
  // Sets of scalars. A string's key is a quotation mark and its bytes; any other's is its JSON.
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

// Owns its schemas, and borrows their JSON. Starts zeroed but for its first two fields.
typedef struct {
  expr_pool *pool;
  bool may_relax;  // what cannot be enforced is left out, and not refused
  schema_list all;
} schema_document;

void schema_document_deinit(schema_document *document);

// One that allows any value of those types.
schema *schema_add(schema_document *document, value_types types);
schema *schema_add_not(schema_document *document, schema *negated);
void schema_add_property(schema *self, span name, schema *value);

// Makes `bound` the minimum, if `sign` is 1, or the maximum, if it is -1, unless it is looser.
void tighten_bound(number_bound *self, number_bound bound, int sign);
long double number_of(const json_t *value);

// Fails, unless the document may relax. `why` follows the keyword.
void schema_refuse(schema_document *document, const char *keyword, const char *why);

schema *schema_read(schema_document *document, const json_t *root);

// What allows just the values that `self` does not.
schema *schema_negation(schema_document *document, schema *self);
