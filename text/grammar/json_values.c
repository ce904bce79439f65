#include "text/grammar/json_values.h"

#include "text/chat/marked_text.h"
#include "text/chat/reply_cursor.h"
#include "text/grammar/lowering.h"
#include "text/grammar/regex.h"

// Without a limit, a model that wants to say something else writes spaces for ever.
#define WHITE_SPACE "[ \\t\\n\\r]{0,32}"

// The keys that the reply parser reads back unchanged. It accepts no NUL in a key.
#define JSON_KEY "[^\\0]*"
#define BARE_CHARACTER "[^\\0-\\x20:,{}\\[\\]<\"]"
#define GEMMA_KEY BARE_CHARACTER "( *" BARE_CHARACTER ")*"
#define TAGGED_KEY "[^\\0-\\x1f<>\"]{1,256}"

void add_conjuncts(lowering *self, schema_list *rules, schema *added) {
  if (!pool_spend(self->pool, 1 + rules->count / 8)) return;
  for (size_t i = 0; i < rules->count; i++) {
    if (rules->items[i] == added) return;
  }
  if (!added->only_includes) ARRAY_PUSH(rules, added);
  for (size_t i = 0; i < added->all_of.count; i++)
    add_conjuncts(self, rules, added->all_of.items[i]);
  if (added->negated) add_conjuncts(self, rules, schema_negation(self->document, added->negated));
}

typedef expr lowering_step(lowering *self, const schema_list *schemas, place where);

static expr remembered(lowering *self, lowering_step *step, const schema_list *schemas,
                       place where) {
  byte_array key = {0};
  ARRAY_APPEND(&key, ((char[]){'s', where.types, where.role, where.levels}), 4);
  ARRAY_APPEND(&key, (const char *)&step, sizeof step);
  ARRAY_APPEND(&key, (const char *)&self->serial, sizeof self->serial);
  ARRAY_APPEND(&key, (const char *)schemas->items, schemas->count * sizeof(schema *));
  expr result;
  if (!pool_recall(self->pool, span_of(&key), &result)) {
    result = pool_remember(self->pool, span_of(&key), step(self, schemas, where));
  }
  free(key.items);
  return result;
}

static expr lower_plain(lowering *self, const schema_list *rules, place where) {
  if (lacks_values(self, rules)) return EXPR_NOTHING;
  expr result = EXPR_NOTHING;
  if (where.types & TYPE_SCALAR) {
    result = remembered(self, lower_scalars, rules, (place){where.types, where.role, 0});
  }
  if (where.levels && where.types & TYPE_ARRAY) {
    result = expr_or(self->pool, lower_array(self, rules, where), result);
  }
  if (where.levels && where.types & TYPE_OBJECT) {
    result = expr_or(self->pool, lower_object(self, rules, where), result);
  }
  return result;
}

static value_types common_types(const schema_list *rules, value_types types) {
  for (size_t i = 0; i < rules->count; i++) types &= rules->items[i]->types;
  return types;
}

static lowering_step multiply_out;

static expr lower_rules(lowering *self, const schema_list *rules, place where) {
  where.types = common_types(rules, where.types);
  if (!pool_spend(self->pool, rules->count) || !where.types || !pool_enter(self->pool)) {
    return EXPR_NOTHING;
  }
  expr result = remembered(self, multiply_out, rules, where);
  pool_leave(self->pool);
  return result;
}

static expr lower_with(lowering *self, schema_list *rules, schema *added, place where) {
  size_t count = rules->count;
  add_conjuncts(self, rules, added);
  expr result = lower_rules(self, rules, where);
  rules->count = count;
  return result;
}

// The last of `given` is a "oneOf". Returns EXPR_NOTHING if, judging by types, enums and
// discriminators, at most one of its branches can hold together with the other rules. That is the
// usual case, and it does not depend on the nesting level.
static expr find_rival(lowering *self, const schema_list *given, place where) {
  schema_list rules = {0}, branches = given->items[given->count - 1]->branches;
  ARRAY_APPEND(&rules, given->items, given->count - 1);
  int possible = 0;
  for (size_t i = 0; i < branches.count && possible < 2 && pool_spend(self->pool, rules.count);
       i++) {
    add_conjuncts(self, &rules, branches.items[i]);
    value_types types = common_types(&rules, where.types);
    possible += types && !lacks_values(self, &rules) &&
                (types != TYPE_OBJECT || !has_clashing_tags(self, &rules));
    rules.count = given->count - 1;
  }
  free(rules.items);
  return possible < 2 ? EXPR_NOTHING : EXPR_EMPTY;
}

// A value of a "oneOf" must match no other branch, so this adds the negation of each branch that
// overlaps the chosen one.
static expr lower_only_branch(lowering *self, schema_list *rules, schema *choice, size_t chosen,
                              place where) {
  schema_list branches = choice->branches, rivals = {0};
  size_t count = rules->count;
  add_conjuncts(self, rules, branches.items[chosen]);
  ARRAY_PUSH(rules, choice);
  bool has_rival = remembered(self, find_rival, rules, (place){.types = where.types});
  rules->count--;
  for (size_t i = 0; has_rival && i < branches.count && pool_ok(self->pool); i++) {
    if (i == chosen || !lower_with(self, rules, branches.items[i], where)) continue;
    ARRAY_PUSH(&rivals, branches.items[i]);
  }
  for (size_t i = 0; i < rivals.count; i++) {
    add_conjuncts(self, rules, schema_negation(self->document, rivals.items[i]));
  }
  free(rivals.items);
  expr result = lower_rules(self, rules, where);
  rules->count = count;
  return result;
}

// Distributes the rules over the first "anyOf" or "oneOf" among them, and returns the union of its
// branches.
static expr multiply_out(lowering *self, const schema_list *given, place where) {
  size_t at = 0;
  while (at < given->count && !given->items[at]->branches.count) at++;
  if (at == given->count) return lower_plain(self, given, where);
  schema *choice = given->items[at];
  schema_list rules = {0};
  ARRAY_APPEND(&rules, given->items, at);
  ARRAY_APPEND(&rules, given->items + at + 1, given->count - at - 1);
  expr result = EXPR_NOTHING;
  for (size_t i = choice->branches.count; i-- && pool_ok(self->pool);) {
    expr branch = choice->is_one_of ? lower_only_branch(self, &rules, choice, i, where)
                                    : lower_with(self, &rules, choice->branches.items[i], where);
    result = expr_or(self->pool, branch, result);
  }
  free(rules.items);
  return result;
}

expr lower(lowering *self, const schema_list *schemas, place where) {
  schema_list rules = {0};
  for (size_t i = 0; i < schemas->count; i++) add_conjuncts(self, &rules, schemas->items[i]);
  expr result = lower_rules(self, &rules, where);
  free(rules.items);
  return result;
}

static string_form form_of(expr_pool *pool, const char *content, spelling how, expr quote) {
  return (string_form){how, expr_regex(pool, span_of_text(content), REGEX_WHOLE, how), quote};
}

// Unescaped text. It must not contain its closing delimiter, even spelled in ordinary tokens.
static string_form raw_form(expr_pool *pool, span end, expr quote) {
  end = trimmed(end);
  if (end.size && *end.bytes == *MARK) end = span_slice(end, 1, end.size);
  string_form form = form_of(pool, "[^]*", SPELLING_RAW, quote);
  form.content = expr_without(pool, form.content, expr_literal(pool, end));
  return form;
}

expr expr_json_values(schema_document *document, schema *root, value_types types,
                      const notation *how) {
  expr_pool *pool = document->pool;
  lowering self = {.document = document, .pool = pool, .notation = how, .serial = ++pool->visits};
  if (how->quote.size) {
    self.space = EXPR_EMPTY;
    self.strings[STRING_VALUE] = raw_form(pool, how->quote, expr_literal(pool, how->quote));
    self.strings[STRING_KEY] = form_of(pool, GEMMA_KEY, SPELLING_RAW, EXPR_EMPTY);
  } else {
    expr quote = expr_literal(pool, SPAN("\""));
    self.space = expr_regex(pool, SPAN(WHITE_SPACE), REGEX_WHOLE, SPELLING_RAW);
    self.strings[STRING_VALUE] = form_of(pool, "[^]*", SPELLING_JSON, quote);
    self.strings[STRING_KEY] = form_of(pool, JSON_KEY, SPELLING_JSON, quote);
  }
  if (how->before_key.size) {
    self.strings[STRING_TAGGED_KEY] = form_of(pool, TAGGED_KEY, SPELLING_RAW, EXPR_EMPTY);
    self.strings[STRING_TAGGED_VALUE] = raw_form(pool, how->after_value, EXPR_EMPTY);
  }
  self.comma = expr_concat(pool, expr_literal(pool, SPAN(",")), self.space);
  return lower(&self, &(schema_list){&root, 1, 1}, (place){types, STRING_VALUE, NESTING_LIMIT});
}
