// A value fails a schema if it breaks one of its rules, so a negation has a branch for each way to
// do that.
#include <math.h>

#include "text/grammar/schema.h"

static schema *add_branch(schema_document *document, schema *result, value_types types) {
  schema *branch = schema_add(document, types);
  ARRAY_PUSH(&result->branches, branch);
  return branch;
}

static int compare_numbers(const void *left, const void *right) {
  long double a = *(const long double *)left, b = *(const long double *)right;
  return (a > b) - (a < b);
}

static void negate_values(schema_document *document, json_t *values, schema *result) {
  add_branch(document, result, ANY_TYPE & ~TYPE_NUMBER)->excluded_values = json_incref(values);
  ARRAY(long double) numbers = {0};
  ARRAY_APPEND(&numbers, ((long double[]){-INFINITY, INFINITY}), 2);
  const char *key;
  json_t *value;
  json_object_foreach(values, key, value) {
    if (json_is_number(value)) ARRAY_PUSH(&numbers, number_of(value));
  }
  qsort(numbers.items, numbers.count, sizeof *numbers.items, compare_numbers);
  for (size_t i = 1; i < numbers.count && pool_ok(document->pool); i++) {
    schema *gap = add_branch(document, result, TYPE_NUMBER);
    gap->min = (number_bound){numbers.items[i - 1], true};
    gap->max = (number_bound){numbers.items[i], true};
  }
  free(numbers.items);
}

static count_range *count_of(schema *self, value_types type) {
  if (type == TYPE_STRING) return &self->length;
  return type == TYPE_ARRAY ? &self->item_count : &self->key_count;
}

static void negate_bounds(schema_document *document, schema *self, schema *result) {
  if (!isinf(self->min.value)) {
    add_branch(document, result, self->types & TYPE_NUMBER)->max =
        (number_bound){self->min.value, !self->min.is_exclusive};
  }
  if (!isinf(self->max.value)) {
    add_branch(document, result, self->types & TYPE_NUMBER)->min =
        (number_bound){self->max.value, !self->max.is_exclusive};
  }
  static const value_types counted[] = {TYPE_STRING, TYPE_ARRAY, TYPE_OBJECT};
  for (size_t i = 0; i < COUNT_OF(counted); i++) {
    value_types type = counted[i];
    count_range range = *count_of(self, type);
    if (range.min) count_of(add_branch(document, result, type), type)->max = range.min - 1;
    if (range.max != UNBOUNDED)
      count_of(add_branch(document, result, type), type)->min = range.max + 1;
  }
}

static void negate_properties(schema_document *document, const schema *self, schema *result) {
  for (size_t i = 0; i < self->required.count && pool_ok(document->pool); i++) {
    schema_add_property(add_branch(document, result, TYPE_OBJECT), self->required.items[i],
                        schema_add(document, 0));
  }
  for (size_t i = 0; i < self->properties.count && pool_ok(document->pool); i++) {
    schema_member member = self->properties.items[i];
    schema *branch = add_branch(document, result, TYPE_OBJECT);
    ARRAY_PUSH(&branch->required, member.name);
    schema_add_property(branch, member.name, schema_add_not(document, member.value));
  }
}

static void negate_combinations(schema_document *document, const schema *self, schema *result) {
  if (self->negated) ARRAY_PUSH(&result->branches, self->negated);
  for (size_t i = 0; i < self->all_of.count; i++) {
    add_branch(document, result, ANY_TYPE)->negated = self->all_of.items[i];
  }
  if (!self->branches.count) return;
  schema *none = add_branch(document, result, ANY_TYPE);
  for (size_t i = 0; i < self->branches.count; i++) {
    schema *negated = schema_add_not(document, self->branches.items[i]);
    ARRAY_PUSH(&none->all_of, negated);
  }
}

static bool is_rule(const schema *given) {
  return given && !json_is_true(given->source) &&
         !(json_is_object(given->source) && !json_object_size(given->source));
}

static const char *keyword_without_negation(const schema *self) {
  if (self->multiple_of.units) return "multipleOf";
  if (self->format) return "format";
  if (self->prefix_items.count || is_rule(self->other_items)) return "items";
  if (self->has_unique_items) return "uniqueItems";
  if (is_rule(self->other_properties)) return "additionalProperties";
  if (self->pattern_properties.count) return "patternProperties";
  if (is_rule(self->property_names)) return "propertyNames";
  return self->is_one_of ? "oneOf" : NULL;
}

schema *schema_negation(schema_document *document, schema *self) {
  if (self->negation) return self->negation;
  schema *result = self->negation = schema_add(document, ANY_TYPE);
  const char *keyword = keyword_without_negation(self);
  if (keyword) {
    schema_refuse(document, keyword,
                  "is not supported under \"not\" or \"if\", or in a branch of \"oneOf\" that can "
                  "match together with another");
  }
  if (keyword || self->is_relaxed) return result;
  add_branch(document, result, ANY_TYPE & ~self->types);
  if (self->values) negate_values(document, self->values, result);
  if (self->pattern.bytes)
    add_branch(document, result, TYPE_STRING)->excluded_pattern = self->pattern;
  negate_bounds(document, self, result);
  negate_properties(document, self, result);
  negate_combinations(document, self, result);
  return result;
}
