// Arrays: a rule for each of the first items, and one for all the others.
#include "base/numbers.h"
#include "text/grammar/lowering.h"

// Items are unique by keeping the set of those already written, and so of few values.
enum { UNIQUE_VALUE_LIMIT = 12 };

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

static expr arrangements(lowering *self, const expr *values, size_t value_count,
                         count_range count) {
  expr_pool *pool = self->pool;
  expr *after = NEW_ARRAY(expr, 1U << value_count);  // by the set of values that are used
  for (unsigned used = 1U << value_count; used--;) {
    int written = __builtin_popcount(used);
    expr next = EXPR_NOTHING;
    for (size_t i = 0; i < value_count && written < count.max; i++) {
      if (used >> i & 1) continue;
      next = expr_or(pool, expr_concat(pool, values[i], after[used | 1U << i]), next);
    }
    if (used) next = expr_concat(pool, self->comma, next);
    after[used] = written >= count.min ? expr_optional(pool, next) : next;
  }
  expr result = after[0];
  free(after);
  return result;
}

// False unless the items have few values.
static bool unique_items(lowering *self, const schema_list *rules, count_range count, place where,
                         expr *out) {
  schema_list schemas = item_schemas(rules, 0), item_rules = {0};
  for (size_t i = 0; i < schemas.count; i++) add_conjuncts(self, &item_rules, schemas.items[i]);
  span_list keys = {0};
  bool has_few = list_values(self, &item_rules, &keys) && keys.count <= UNIQUE_VALUE_LIMIT;
  expr values[UNIQUE_VALUE_LIMIT];
  for (size_t i = 0; has_few && i < keys.count; i++) {
    schema *only = schema_add(self->document, TYPE_SCALAR);
    only->values = json_object();
    json_object_setn_nocheck(only->values, keys.items[i].bytes, keys.items[i].size, json_null());
    ARRAY_PUSH(&schemas, only);
    values[i] = expr_concat(self->pool, lower(self, &schemas, place_within(where)), self->space);
    schemas.count--;
  }
  if (has_few) *out = arrangements(self, values, keys.count, count);
  free(keys.items);
  free(item_rules.items);
  free(schemas.items);
  return has_few;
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
                    "needs items of an \"enum\" of at most 12 scalars");
    }
    items = any_items(self, rules, listed, count, where);
  }
  return SEQUENCE(pool, expr_literal(pool, SPAN("[")), self->space, items,
                  expr_literal(pool, SPAN("]")));
}
