#include "text/grammar/schema.h"

#include <math.h>

void schema_document_deinit(schema_document *document) {
  for (size_t i = 0; i < document->all.count; i++) {
    schema *each = document->all.items[i];
    json_decref(each->values);
    json_decref(each->excluded_values);
    free(each->prefix_items.items);
    free(each->properties.items);
    free(each->pattern_properties.items);
    map_deinit(&each->properties_by_name);
    free(each->required.items);
    free(each->all_of.items);
    free(each->branches.items);
    free(each);
  }
  free(document->all.items);
}

schema *schema_add(schema_document *document, value_types types) {
  pool_borrow(document->pool, sizeof(schema));
  schema *self = NEW(schema);
  self->types = types;
  self->min.value = -INFINITY;
  self->max.value = INFINITY;
  self->length.max = self->item_count.max = self->key_count.max = UNBOUNDED;
  ARRAY_PUSH(&document->all, self);
  return self;
}

schema *schema_add_not(schema_document *document, schema *negated) {
  schema *self = schema_add(document, ANY_TYPE);
  self->negated = negated;
  return self;
}

void schema_add_property(schema *self, span name, schema *value) {
  ARRAY_PUSH(&self->properties, (schema_member){name, value});
  map_put(&self->properties_by_name, name.bytes, name.size, value);
}

void tighten_bound(number_bound *self, number_bound bound, int sign) {
  if (sign * bound.value > sign * self->value ||
      (bound.value == self->value && bound.is_exclusive)) {
    *self = bound;
  }
}

long double number_of(const json_t *value) {
  return json_is_integer(value) ? (long double)json_integer_value(value) : json_real_value(value);
}

void schema_refuse(schema_document *document, const char *keyword, const char *why) {
  if (document->may_relax) return;
  int shown = (int)strnlen(keyword, 64);
  while ((keyword[shown] & 0xC0) == 0x80) shown--;  // to the start of a character
  pool_fail(document->pool, failure(STATUS_INVALID_ARGUMENT, "\"%.*s\" %s", shown, keyword, why));
}
