// Arrays: a rule for each of the first items, and one for all the others.
#include "base/numbers.h"
#include "text/grammar/lowering.h"
#include "text/grammar/unique_items.h"

static schema_list item_schemas(const schema_list *rules, size_t index) {
  schema_list schemas = {0};
  for (size_t i = 0; i < rules->count; i++) {
    const schema *rule = rules->items[i];
    bool is_listed = index < rule->prefix_items.count;
    schema *found = is_listed ? rule->prefix_items.items[index] : rule->other_items;
    if (found) ARRAY_PUSH(&schemas, found);
  }
  return schemas;
}

static expr lower_item(lowering *self, const schema_list *rules, size_t index, place where) {
  schema_list schemas = item_schemas(rules, index);
  expr item = lower(self, &schemas, place_within(where));
  free(schemas.items);
  return expr_concat(self->pool, item, self->space);
}

static expr any_items(lowering *self, const schema_list *rules, int32_t listed, count_range count,
                      place where) {
  expr_pool *pool = self->pool;
  listed = MIN(MAX(listed, 1), count.max);
  expr result = EXPR_EMPTY;
  if (listed < count.max) {
    expr other = expr_concat(pool, self->comma, lower_item(self, rules, listed, where));
    result = expr_repeat(pool, other, MAX(count.min - listed, 0),
                         count.max == UNBOUNDED ? UNBOUNDED : count.max - listed);
  }
  for (int32_t i = listed - 1; i >= 0 && pool_spend(pool, rules->count); i--) {
    result =
        SEQUENCE(pool, i ? self->comma : EXPR_EMPTY, lower_item(self, rules, i, where), result);
    if (i >= count.min) result = expr_optional(pool, result);
  }
  return result;
}

// Returns false if "uniqueItems" cannot be enforced, as when an item may be an array or an object.
static bool unique_items(lowering *self, const schema_list *rules, count_range count, place where,
                         expr *out) {
  if (!is_known_quote(self->notation->quote)) return false;
  schema_list schemas = item_schemas(rules, 0);
  place scalar = {TYPE_SCALAR, STRING_VALUE, 0}, other = place_within(where);
  other.types &= ~TYPE_SCALAR;
  bool are_scalars = !lower(self, &schemas, other);
  if (are_scalars) {
    expr item = lower(self, &schemas, scalar);
    *out = expr_unique_items(self->pool, item, self->space, count.min, count.max);
  }
  free(schemas.items);
  return are_scalars;
}

expr lower_array(lowering *self, const schema_list *rules, place where) {
  expr_pool *pool = self->pool;
  count_range count = {0, UNBOUNDED};
  int32_t listed = 0;
  bool is_unique = false;
  for (size_t i = 0; i < rules->count; i++) {
    narrow_count(&count, rules->items[i]->item_count);
    listed = MAX(listed, (int32_t)rules->items[i]->prefix_items.count);
    is_unique |= rules->items[i]->has_unique_items;
  }
  if (count.min > count.max) return EXPR_NOTHING;
  is_unique &= count.max > 1;
  expr items;
  if (!is_unique || listed || !unique_items(self, rules, count, where, &items)) {
    if (is_unique) {
      schema_refuse(self->document, "uniqueItems",
                    "needs one schema for all items, which allows no array or object");
    }
    items = any_items(self, rules, listed, count, where);
  }
  return SEQUENCE(pool, expr_literal(pool, SPAN("[")), self->space, items,
                  expr_literal(pool, SPAN("]")));
}
