// Objects: the named properties in order, each once at most, and then any others.
#include <strings.h>

#include "base/numbers.h"
#include "text/chat/tool_signature.h"
#include "text/grammar/lowering.h"
#include "text/grammar/regex.h"

typedef struct {
  span name;
  bool is_required;
  expr member;
} property;

typedef struct {
  lowering *with;
  expr_pool *pool;
  const schema_list *rules;
  place where;
  bool is_tagged;
  string_role key_role;
  string_form key_form;
  schema_list name_rules;
  ARRAY(property) properties;
  size_t required_count;
  count_range count;
} object;

// ---- One member

// Removes from `strings` those that the reply parser would read as another of `types`, such as an
// unquoted null. If `types` has no string, none is left.
static expr read_as_strings(expr_pool *pool, expr strings, value_types types) {
  static const struct {
    value_types types;
    const char *pattern;
  } readings[] = {
      {TYPE_NULL, "null|None"},
      {TYPE_BOOLEAN, "[tT]rue|[fF]alse"},
      {TYPE_NUMBER, "-?(0|[1-9]\\d*)(\\.\\d+)?([eE][+-]?\\d+)?\\s*"},
      {TYPE_ARRAY, "\\[[^]*\\]\\s*"},
      {TYPE_OBJECT, "\\{[^]*\\}\\s*"},
  };
  if (!(types & TYPE_STRING)) return EXPR_NOTHING;
  for (size_t i = 0; i < COUNT_OF(readings) && strings; i++) {
    if (!(types & readings[i].types)) continue;
    expr alike = expr_regex(pool, span_of_text(readings[i].pattern), REGEX_WHOLE, SPELLING_RAW);
    strings = expr_except(pool, strings, alike);
  }
  return strings;
}

static expr with_python_words(expr_pool *pool, expr values) {
  expr words = EXPR_NOTHING;
  for (size_t i = 0; i < COUNT_OF(python_words); i++) {
    if (!expr_matches(pool, values, span_of_text(python_words[i].json))) continue;
    words = expr_or(pool, expr_literal(pool, span_of_text(python_words[i].python)), words);
  }
  return expr_or(pool, words, values);
}

static expr tagged_member(object *self, expr key, span name, const schema_list *schemas) {
  expr_pool *pool = self->pool;
  const notation *how = self->with->notation;
  expr strings = lower(self->with, schemas, (place){TYPE_STRING, STRING_TAGGED_VALUE, 0});
  place where = place_within(self->where);
  where.types = ANY_TYPE & ~TYPE_STRING;
  if (!how->after_json_key.size) {
    value_types types = parameter_types(how->signature, name);
    strings = read_as_strings(pool, strings, types);
    where.types = types & TYPE_STRING ? types & ~TYPE_STRING : ANY_TYPE;
  }
  span after_json_key = how->after_json_key.size ? how->after_json_key : how->after_key;
  expr others = lower(self->with, schemas, where);
  if (!how->after_json_key.size) others = with_python_words(pool, others);
  others = expr_concat(pool, expr_literal(pool, after_json_key), others);
  expr value =
      expr_or(pool, expr_concat(pool, expr_literal(pool, how->after_key), strings), others);
  return SEQUENCE(pool, expr_literal(pool, how->before_key), key, value,
                  expr_literal(pool, how->after_value));
}

// `name` is empty unless the property is a named one.
static expr lower_member(object *self, expr key, span name, const schema_list *schemas) {
  if (!key) return EXPR_NOTHING;
  if (self->is_tagged) return tagged_member(self, key, name, schemas);
  expr space = self->with->space, value = lower(self->with, schemas, place_within(self->where));
  return SEQUENCE(self->pool, key, space, expr_literal(self->pool, SPAN(":")), space, value, space);
}

static expr quoted(object *self, expr content) {
  return SEQUENCE(self->pool, self->key_form.quote, content, self->key_form.quote);
}

static expr key_pattern(object *self, span pattern) {
  return expr_regex(self->pool, pattern, REGEX_ANYWHERE, self->key_form.how);
}

static expr allowed_keys(object *self) {
  return lower(self->with, &self->name_rules, (place){TYPE_STRING, self->key_role, 0});
}

// ---- Named properties

// `places` gives the index of each name that has been added.
static void add_property(object *self, json_t *places, span name, bool is_required) {
  if (!pool_spend(self->pool, 4 + name.size / 16)) return;
  size_t at = self->properties.count;
  const json_t *known = json_object_getn(places, name.bytes, name.size);
  if (known) at = (size_t)json_integer_value(known);
  if (at >= self->properties.count) {
    json_object_setn_new_nocheck(places, name.bytes, name.size, json_integer((json_int_t)at));
    ARRAY_PUSH(&self->properties, (property){.name = name});
  }
  self->required_count += is_required && !self->properties.items[at].is_required;
  self->properties.items[at].is_required |= is_required;
}

static void list_properties(object *self) {
  json_t *places = json_object();
  for (size_t r = 0; r < self->rules->count && pool_ok(self->pool); r++) {
    const schema *rule = self->rules->items[r];
    for (size_t i = 0; i < rule->properties.count; i++) {
      add_property(self, places, rule->properties.items[i].name, false);
    }
  }
  for (size_t r = 0; r < self->rules->count && pool_ok(self->pool); r++) {
    const schema *rule = self->rules->items[r];
    for (size_t i = 0; i < rule->required.count; i++) {
      add_property(self, places, rule->required.items[i], true);
    }
  }
  json_decref(places);
}

// The order of Jinja's dictsort, in which Gemma's template writes tools and earlier calls.
static int compare_names(const void *left, const void *right) {
  return strcasecmp(((const property *)left)->name.bytes, ((const property *)right)->name.bytes);
}

static schema_list schemas_named(object *self, span name, span spelled) {
  schema_list schemas = {0};
  for (size_t r = 0; r < self->rules->count && pool_spend(self->pool, 1); r++) {
    const schema *rule = self->rules->items[r];
    size_t before = schemas.count;
    schema *named = map_get(&rule->properties_by_name, name.bytes, name.size);
    if (named) ARRAY_PUSH(&schemas, named);
    for (size_t i = 0; i < rule->pattern_properties.count; i++) {
      schema_member each = rule->pattern_properties.items[i];
      if (expr_matches(self->pool, key_pattern(self, each.name), spelled)) {
        ARRAY_PUSH(&schemas, each.value);
      }
    }
    if (schemas.count == before && rule->other_properties)
      ARRAY_PUSH(&schemas, rule->other_properties);
  }
  return schemas;
}

static expr named_key(object *self, span spelled) {
  expr_pool *pool = self->pool;
  expr key = quoted(self, expr_literal(pool, spelled));
  if (self->name_rules.count) return expr_and(pool, key, allowed_keys(self));
  if (expr_matches(pool, self->key_form.content, spelled)) return key;
  string_form text = self->with->strings[STRING_VALUE];  // Gemma's keys may be quoted
  if (!self->with->notation->quote.size || !expr_matches(pool, text.content, spelled)) {
    return EXPR_NOTHING;
  }
  return SEQUENCE(pool, text.quote, key, text.quote);
}

// False if the property is required and can have no value.
static bool lower_property(object *self, property *each) {
  byte_array spelled = {0};
  append_spelled(&spelled, each->name, self->key_form.how);
  schema_list schemas = schemas_named(self, each->name, span_of(&spelled));
  each->member = lower_member(self, named_key(self, span_of(&spelled)), each->name, &schemas);
  free(schemas.items);
  free(spelled.items);
  return (each->member || !each->is_required) && pool_ok(self->pool);
}

bool has_clashing_tags(lowering *self, const schema_list *rules) {
  schema_list tags = {0};
  bool found = false;
  for (size_t r = 0; r < rules->count && !found; r++) {
    const schema *rule = rules->items[r];
    for (size_t i = 0; i < rule->required.count && !found && pool_ok(self->pool); i++) {
      span name = rule->required.items[i];
      pool_spend(self->pool, rules->count * (1 + name.size / 64));
      tags.count = 0;
      for (size_t other = 0; other < rules->count; other++) {
        schema *named = map_get(&rules->items[other]->properties_by_name, name.bytes, name.size);
        if (named) add_conjuncts(self, &tags, named);
      }
      found = lacks_values(self, &tags);
    }
  }
  free(tags.items);
  return found;
}

// ---- Other properties

// Partitions `keys` by each pattern of "patternProperties" in turn, from pattern `index` of rule
// `at`. `schemas` are those that apply to these keys so far, and `has_matched` says whether the
// keys match an earlier pattern of that rule.
static expr split_keys(object *self, expr keys, schema_list *schemas, size_t at, size_t index,
                       bool has_matched) {
  expr_pool *pool = self->pool;
  if (at == self->rules->count || !keys) return lower_member(self, keys, SPAN(""), schemas);
  if (!pool_enter(pool)) return EXPR_NOTHING;
  const schema *rule = self->rules->items[at];
  size_t count = schemas->count;
  expr result;
  if (index == rule->pattern_properties.count) {
    if (!has_matched && rule->other_properties) ARRAY_PUSH(schemas, rule->other_properties);
    result = split_keys(self, keys, schemas, at + 1, 0, false);
  } else {
    schema_member each = rule->pattern_properties.items[index];
    expr pattern = quoted(self, key_pattern(self, each.name));
    result =
        split_keys(self, expr_except(pool, keys, pattern), schemas, at, index + 1, has_matched);
    ARRAY_PUSH(schemas, each.value);
    expr inside = split_keys(self, expr_and(pool, keys, pattern), schemas, at, index + 1, true);
    result = expr_or(pool, inside, result);
  }
  schemas->count = count;
  pool_leave(pool);
  return result;
}

static expr other_member(object *self) {
  expr_pool *pool = self->pool;
  bool is_listed = false, is_open = (size_t)self->count.min > self->required_count;
  expr patterns = EXPR_NOTHING, named = EXPR_NOTHING;
  for (size_t r = 0; r < self->rules->count; r++) {
    const schema *rule = self->rules->items[r];
    bool is_shut = rule->other_properties && !rule->other_properties->types;
    if (is_shut && !rule->pattern_properties.count) return EXPR_NOTHING;
    is_listed |= rule->lists_properties;
    is_open |= rule->other_properties != NULL;
    for (size_t i = 0; i < rule->pattern_properties.count; i++) {
      patterns = expr_or(pool, key_pattern(self, rule->pattern_properties.items[i].name), patterns);
    }
  }
  expr keys = allowed_keys(self);
  if (is_listed && !is_open) keys = expr_and(pool, keys, quoted(self, patterns));
  for (size_t i = 0; i < self->properties.count && keys; i++) {
    named = expr_or(pool, expr_spellings(pool, self->properties.items[i].name, self->key_form.how),
                    named);
  }
  // The parser types these names by the signature, which may have them from another branch.
  const char *typed_name;
  json_t *types, *signature = self->is_tagged ? self->with->notation->signature : NULL;
  json_object_foreach(signature, typed_name, types) {
    if (!pool_spend(pool, 1)) break;
    named = expr_or(pool, expr_literal(pool, span_of_text(typed_name)), named);
  }
  schema_list schemas = {0};
  expr result =
      split_keys(self, expr_except(pool, keys, quoted(self, named)), &schemas, 0, 0, false);
  free(schemas.items);
  return result;
}

// ---- The sequence of members

static expr comma_after(const object *self, int32_t written) {
  return written && !self->is_tagged ? self->with->comma : EXPR_EMPTY;
}

static expr other_members(object *self, expr member, int32_t written) {
  expr_pool *pool = self->pool;
  int32_t max = self->count.max, least = MAX(self->count.min - written, 0);
  if (written >= max) return written == max ? EXPR_EMPTY : EXPR_NOTHING;
  expr more = expr_repeat(pool, expr_concat(pool, comma_after(self, 1), member), MAX(least - 1, 0),
                          max == UNBOUNDED ? max : max - written - 1);
  expr some = SEQUENCE(pool, comma_after(self, written), member, more);
  return least ? some : expr_optional(pool, some);
}

static expr members(object *self) {
  expr_pool *pool = self->pool;
  expr other = other_member(self);
  if (other && (size_t)self->count.min > self->required_count + 1) {  // a key might be repeated
    schema_refuse(self->with->document, "minProperties",
                  "may ask for only one property beyond the required, unless all are named");
  }
  // `rest[n]` is what may follow n members. Counts above `top` need not be told apart.
  int32_t most = self->count.max == UNBOUNDED ? MAX(self->count.min, 1) : self->count.max;
  int32_t top = MIN(most, (int32_t)self->properties.count);
  expr *rest = NEW_ARRAY(expr, top + 1);
  for (int32_t n = 0; n <= top; n++) rest[n] = other_members(self, other, n);
  for (size_t i = self->properties.count; i-- && pool_spend(pool, top);) {
    property each = self->properties.items[i];
    for (int32_t n = 0; n <= top; n++) {
      expr after = n < self->count.max ? rest[MIN(n + 1, top)] : EXPR_NOTHING;
      expr with = SEQUENCE(pool, comma_after(self, n), each.member, after);
      rest[n] = each.is_required ? with : expr_or(pool, with, rest[n]);
    }
  }
  expr result = rest[0];
  free(rest);
  return result;
}

expr lower_object(lowering *with, const schema_list *rules, place where) {
  expr_pool *pool = with->pool;
  object self = {
      .with = with, .pool = pool, .rules = rules, .where = where, .count.max = UNBOUNDED};
  self.is_tagged = with->notation->before_key.size && where.levels == NESTING_LIMIT;
  self.key_role = self.is_tagged ? STRING_TAGGED_KEY : STRING_KEY;
  self.key_form = with->strings[self.key_role];
  for (size_t i = 0; i < rules->count; i++) {
    narrow_count(&self.count, rules->items[i]->key_count);
    if (rules->items[i]->property_names)
      ARRAY_PUSH(&self.name_rules, rules->items[i]->property_names);
  }
  list_properties(&self);
  if (with->notation->quote.size && self.properties.count) {
    qsort(self.properties.items, self.properties.count, sizeof(property), compare_names);
  }
  bool is_possible = self.count.min <= self.count.max && !has_clashing_tags(with, rules);
  for (size_t i = 0; i < self.properties.count && is_possible; i++) {
    is_possible = lower_property(&self, &self.properties.items[i]);
  }
  expr result = is_possible ? members(&self) : EXPR_NOTHING;
  free(self.properties.items);
  free(self.name_rules.items);
  if (self.is_tagged) return result;
  return SEQUENCE(pool, expr_literal(pool, SPAN("{")), with->space, result,
                  expr_literal(pool, SPAN("}")));
}
