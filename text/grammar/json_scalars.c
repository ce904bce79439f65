// Null, booleans, numbers and strings.
#include <math.h>

#include "text/grammar/lowering.h"
#include "text/grammar/regex.h"

typedef ARRAY(span) span_list;

static void list_keys(json_t *set, span_list *out) {
  for (void *at = json_object_iter(set); at; at = json_object_iter_next(set, at)) {
    ARRAY_PUSH(out, (span){json_object_iter_key(at), json_object_iter_key_len(at)});
  }
}

static bool is_allowed(const schema_list *rules, span key) {
  for (size_t i = 0; i < rules->count; i++) {
    const schema *rule = rules->items[i];
    if (rule->values && !json_object_getn(rule->values, key.bytes, key.size)) return false;
    if (json_object_getn(rule->excluded_values, key.bytes, key.size)) return false;
  }
  return true;
}

// The keys of the scalars that every "enum" and "const" among the rules allows. False if the rules
// have neither.
static bool list_values(lowering *self, const schema_list *rules, span_list *out) {
  json_t *fewest = NULL;
  for (size_t i = 0; i < rules->count; i++) {
    json_t *values = rules->items[i]->values;
    if (values && (!fewest || json_object_size(values) < json_object_size(fewest))) fewest = values;
  }
  if (!fewest || !pool_spend(self->pool, json_object_size(fewest) * rules->count)) return fewest;
  list_keys(fewest, out);
  size_t kept = 0;
  for (size_t i = 0; i < out->count; i++) {
    if (is_allowed(rules, out->items[i])) out->items[kept++] = out->items[i];
  }
  out->count = kept;
  return true;
}

bool lacks_values(lowering *self, const schema_list *rules) {
  size_t lists = 0;
  for (size_t i = 0; i < rules->count; i++) lists += rules->items[i]->values != NULL;
  span_list values = {0};
  bool lacks = lists > 1 && list_values(self, rules, &values) && !values.count;
  free(values.items);
  return lacks;
}

static expr lower_numbers(lowering *self, const schema_list *rules, value_types types) {
  if (types == TYPE_FRACTION) {
    schema_refuse(self->document, "type", "may not leave only the numbers that are no integers");
  }
  number_rules all = {
      .min.value = -INFINITY, .max.value = INFINITY, .only_integers = types == TYPE_INTEGER};
  for (size_t i = 0; i < rules->count; i++) {
    const schema *rule = rules->items[i];
    tighten_bound(&all.min, rule->min, 1);
    tighten_bound(&all.max, rule->max, -1);
    if (rule->multiple_of.units) ARRAY_PUSH(&all.divisors, rule->multiple_of);
  }
  expr result = expr_number(self->pool, &all);
  free(all.divisors.items);
  return result;
}

static expr without_strings(expr_pool *pool, expr content, json_t *set, spelling how) {
  span_list keys = {0};
  list_keys(set, &keys);
  expr excluded = EXPR_NOTHING;
  for (size_t i = 0; i < keys.count && pool_spend(pool, 1); i++) {
    span key = keys.items[i];
    if (*key.bytes != '"') continue;
    excluded = expr_or(pool, expr_spellings(pool, span_slice(key, 1, key.size), how), excluded);
  }
  free(keys.items);
  return expr_except(pool, content, excluded);
}

static expr lower_strings(lowering *self, const schema_list *rules, string_role role) {
  expr_pool *pool = self->pool;
  string_form form = self->strings[role];
  expr character = expr_any_character(pool, form.how), any = expr_star(pool, character);
  count_range length = {0, UNBOUNDED};
  for (size_t i = 0; i < rules->count; i++) narrow_count(&length, rules->items[i]->length);
  expr_list parts = {0};
  ARRAY_PUSH(&parts, expr_repeat(pool, character, length.min, length.max));
  for (size_t i = 0; i < rules->count; i++) {
    const schema *rule = rules->items[i];
    if (rule->format) {
      ARRAY_PUSH(&parts, expr_regex(pool, span_of_text(rule->format), REGEX_WHOLE, form.how));
    }
    if (rule->pattern.bytes) {
      ARRAY_PUSH(&parts, expr_regex(pool, rule->pattern, REGEX_ANYWHERE, form.how));
    }
  }
  ARRAY_PUSH(&parts, form.content);
  expr content = any;
  for (size_t i = 0; i < parts.count; i++) {
    if (parts.items[i] == any) continue;
    content = content == any ? parts.items[i] : expr_and(pool, parts.items[i], content);
  }
  free(parts.items);
  for (size_t i = 0; i < rules->count; i++) {
    const schema *rule = rules->items[i];
    content = without_strings(pool, content, rule->excluded_values, form.how);
    if (!rule->excluded_pattern.bytes) continue;
    expr excluded = expr_regex(pool, rule->excluded_pattern, REGEX_ANYWHERE, form.how);
    content = expr_except(pool, content, excluded);
  }
  return content;
}

static void keep_if_allowed(expr_pool *pool, expr allowed, span text, span_list *kept) {
  if (!expr_matches(pool, allowed, text)) return;
  ARRAY_PUSH(kept, (span){duplicate(text.bytes, text.size), text.size});
}

// The listed values that `allowed` matches: the strings if `strings` is given, or else the others.
static expr among(expr_pool *pool, const span_list *keys, expr allowed,
                  const string_form *strings) {
  span_list kept = {0};
  for (size_t i = 0; i < keys->count && allowed && pool_spend(pool, 4); i++) {
    span key = keys->items[i];
    if ((*key.bytes == '"') != (strings != NULL)) continue;
    byte_array text = {0};
    append_spelled(&text, span_slice(key, !!strings, key.size),
                   strings ? strings->how : SPELLING_RAW);
    keep_if_allowed(pool, allowed, span_of(&text), &kept);
    append_span(&text, SPAN(".0"));
    if (!strings) keep_if_allowed(pool, allowed, span_of(&text), &kept);
    free(text.items);
  }
  expr result = expr_literals(pool, kept.items, kept.count);
  for (size_t i = 0; i < kept.count; i++) free((char *)kept.items[i].bytes);
  free(kept.items);
  return result;
}

expr lower_scalars(lowering *self, const schema_list *rules, place where) {
  static const struct {
    value_types type;
    const char *text;
  } words[] = {{TYPE_NULL, "null"}, {TYPE_BOOLEAN, "true"}, {TYPE_BOOLEAN, "false"}};
  expr_pool *pool = self->pool;
  span_list values = {0};
  bool is_listed = list_values(self, rules, &values);
  value_types types = where.types;
  if (is_listed) {  // so that no work goes into a type without a value
    value_types listed = TYPE_NULL | TYPE_BOOLEAN;
    for (size_t i = 0; i < values.count; i++) {
      listed |= *values.items[i].bytes == '"' ? TYPE_STRING : TYPE_NUMBER;
    }
    types &= listed;
  }
  expr others =
      types & TYPE_NUMBER ? lower_numbers(self, rules, types & TYPE_NUMBER) : EXPR_NOTHING;
  for (size_t i = 0; i < COUNT_OF(words); i++) {
    span word = span_of_text(words[i].text);
    if (!(types & words[i].type) || !is_allowed(rules, word)) continue;
    others = expr_or(pool, expr_literal(pool, word), others);
  }
  expr strings = types & TYPE_STRING ? lower_strings(self, rules, where.role) : EXPR_NOTHING;
  const string_form *form = &self->strings[where.role];
  if (is_listed) {
    others = among(pool, &values, others, NULL);
    strings = among(pool, &values, strings, form);
  }
  free(values.items);
  return expr_or(pool, SEQUENCE(pool, form->quote, strings, form->quote), others);
}
