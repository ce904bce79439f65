#include "text/grammar/grammar_reader.h"

#include "base/json_input.h"
#include "text/chat/marked_text.h"
#include "text/grammar/json_values.h"
#include "text/grammar/regex.h"
#include "text/tokenizer/json_fields.h"

typedef struct {
  expr_pool *pool;
  notation arguments;
  bool has_loose_schema, skips_loose_schemas;
} reader;

static expr read_schema(expr_pool *pool, const json_t *source, bool may_relax, value_types types,
                        const notation *how) {
  schema_document document = {.pool = pool, .may_relax = may_relax};
  schema *root = schema_read(&document, source);
  expr result = pool_ok(pool) ? expr_json_values(&document, root, types, how) : EXPR_NOTHING;
  schema_document_deinit(&document);
  return result;
}

// Makes a part that matches nothing an error, and names the part in the pool's fault.
static expr checked(expr_pool *pool, expr result, const char *kind, span name) {
  if (!result) pool_fail(pool, failure(STATUS_INVALID_ARGUMENT, "nothing can match it"));
  pool->fault = with_context(pool->fault, "%s%.*s", kind, SPAN_FORMAT(name));
  return result;
}

static expr read_arguments(reader *self, const json_t *part) {
  bool is_strict = flag_field(part, "strict", false);
  self->arguments.signature = json_object_get(part, "signature");
  self->has_loose_schema |= !is_strict;
  expr result = EXPR_NOTHING;
  if (is_strict || !self->skips_loose_schemas) {
    result = read_schema(self->pool, json_object_get(part, "arguments"), !is_strict, TYPE_OBJECT,
                         &self->arguments);
  }
  if (!is_strict && !result) {
    result = read_schema(self->pool, json_true(), true, TYPE_OBJECT, &self->arguments);
  }
  return checked(self->pool, result, "the schema of tool ", text_field(part, "tool"));
}

static expr read_texts(expr_pool *pool, const json_t *list) {
  span *texts = NEW_ARRAY(span, json_array_size(list));
  for (size_t i = 0; i < json_array_size(list); i++)
    texts[i] = span_of_json(json_array_get(list, i));
  expr result = expr_literals(pool, texts, json_array_size(list));
  free(texts);
  return result;
}

static expr read_choices(expr_pool *pool, const json_t *list) {
  for (size_t i = 0; i < json_array_size(list); i++) {
    if (!span_find(span_of_json(json_array_get(list, i)), MARK)) continue;
    pool_fail(pool, failure(STATUS_INVALID_ARGUMENT, "one holds U+0001"));
  }
  return checked(pool, read_texts(pool, list), "the choices", SPAN(""));
}

static expr read_schema_text(expr_pool *pool, span text) {
  json_t *parsed = NULL;
  pool_fail(pool, json_parse_input(text.bytes, text.size, &parsed));
  expr result = read_schema(pool, parsed, false, ANY_TYPE, &(notation){0});
  json_decref(parsed);
  return checked(pool, result, "the schema", SPAN(""));
}

static expr read_part(reader *self, json_t *part) {
  expr_pool *pool = self->pool;
  if (!pool_spend(pool, 1)) return EXPR_NOTHING;
  if (json_is_string(part)) return expr_literal(pool, span_of_json(part));
  bool is_sequence = json_is_array(part);
  void *first = json_object_iter(part);
  const char *kind = first ? json_object_iter_key(first) : "";
  json_t *value = is_sequence ? part : json_object_iter_value(first);
  if (is_sequence || strcmp(kind, "any_of") == 0) {
    expr result = is_sequence ? EXPR_EMPTY : EXPR_NOTHING;
    for (size_t i = json_array_size(value); i--;) {
      expr each = read_part(self, json_array_get(value, i));
      result = (is_sequence ? expr_concat : expr_or)(pool, each, result);
    }
    return result;
  }
  if (strcmp(kind, "list") == 0) {
    expr item = read_part(self, value), between = read_part(self, json_object_get(part, "between"));
    return expr_concat(pool, item, expr_star(pool, expr_concat(pool, between, item)));
  }
  if (strcmp(kind, "text_without") == 0) {
    expr anything = expr_star(pool, expr_bytes(pool, 0, UINT8_MAX));
    return expr_without(pool, anything, read_texts(pool, value));
  }
  if (strcmp(kind, "regex") == 0) {
    expr result = expr_regex(pool, span_of_json(value), REGEX_WHOLE, SPELLING_RAW);
    return checked(pool, result, "the regex", SPAN(""));
  }
  if (strcmp(kind, "choices") == 0) return read_choices(pool, value);
  if (strcmp(kind, "schema") == 0) return read_schema_text(pool, span_of_json(value));
  if (strcmp(kind, "arguments") == 0) return read_arguments(self, part);
  pool_fail(pool, failure(STATUS_INVALID_ARGUMENT, "the grammar is not in this version's form"));
  return EXPR_NOTHING;
}

expr grammar_read(expr_pool *pool, span grammar) {
  json_t *root = NULL;
  pool_fail(pool,
            with_context(json_parse_input(grammar.bytes, grammar.size, &root), "the grammar"));
  const json_t *how = json_object_get(root, "notation");
  reader self = {
      .pool = pool,
      .arguments = {text_field(how, "quote"), text_field(how, "before_key"),
                    text_field(how, "after_key"), text_field(how, "after_json_key"),
                    text_field(how, "after_value"), NULL},
  };
  expr result = read_part(&self, json_object_get(root, "reply"));
  if (!pool_ok(pool) && pool->fault.code != STATUS_CANCELLED && self.has_loose_schema) {
    pool_restart(pool);
    self.skips_loose_schemas = true;
    result = read_part(&self, json_object_get(root, "reply"));
  }
  if (!result) pool_fail(pool, failure(STATUS_INVALID_ARGUMENT, "the grammar allows no reply"));
  json_decref(root);
  pool_forget(pool);
  return result;
}
