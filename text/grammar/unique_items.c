#include "text/grammar/unique_items.h"

#include <ctype.h>

#include "base/json_input.h"
#include "base/numbers.h"
#include "text/chat/marked_text.h"
#include "text/grammar/regex.h"
#include "text/tokenizer/json_fields.h"

// Numbers that could equal another as doubles, though their digits differ: those with an exponent,
// negative zero, fractions of over 15 digits, and those that underflow.
#define AMBIGUOUS_NUMBER \
  "-?\\d[\\d.]*[eE].*|-0(\\.0*)?|-?[1-9](?=.*\\.)[\\d.]{16,}|-?0\\.(0*[1-9]\\d{15,}|0{290}\\d*)"

// ---- Every spelling of the value with which a text ends

// A quotation mark inside a string follows a backslash, and the opening one never does.
static expr last_json_string(expr_pool *pool, span text) {
  size_t start = text.size - 2;
  while (text.bytes[start] != '"' || (start && text.bytes[start - 1] == '\\')) start--;
  json_t *string = NULL;
  pool_fail(pool, json_parse_input(text.bytes + start, text.size - start, &string));
  expr quote = expr_bytes(pool, '"', '"');
  expr content = expr_spellings(pool, span_of_json(string), SPELLING_JSON);
  json_decref(string);
  return SEQUENCE(pool, quote, content, quote);
}

// A string in Gemma's notation has one spelling, and never contains GEMMA_QUOTE, marked or not.
static expr last_raw_string(expr_pool *pool, span text) {
  span quote = SPAN(GEMMA_QUOTE);
  size_t start = text.size - 2 * quote.size;
  while (memcmp(text.bytes + start, quote.bytes, quote.size) != 0) start--;
  if (start && text.bytes[start - 1] == *MARK) start--;
  return expr_literal(pool, span_slice(text, start, text.size));
}

static expr last_number_or_word(expr_pool *pool, span text) {
  size_t start = text.size;
  while (start && (isalnum(text.bytes[start - 1]) || strchr(".-", text.bytes[start - 1]))) start--;
  span value = span_slice(text, start, text.size);
  if (isalpha(*value.bytes)) return expr_literal(pool, value);
  if (span_find(value, ".")) {
    while (value.bytes[value.size - 1] == '0') value.size--;
    value.size -= value.bytes[value.size - 1] == '.';
  }
  expr zeros = expr_repeat(pool, expr_bytes(pool, '0', '0'), 1, UNBOUNDED);
  if (!span_find(value, ".")) zeros = expr_concat(pool, expr_bytes(pool, '.', '.'), zeros);
  return expr_concat(pool, expr_literal(pool, value), expr_optional(pool, zeros));
}

static expr last_value(expr_pool *pool, span text) {
  while (isspace((uint8_t)text.bytes[text.size - 1])) text.size--;
  char last = text.bytes[text.size - 1];
  if (last == '"') return last_json_string(pool, text);
  return isalnum(last) ? last_number_or_word(pool, text) : last_raw_string(pool, text);
}

bool is_known_quote(span quote) {
  return !quote.size || spans_equal(quote, SPAN(GEMMA_QUOTE)) ||
         spans_equal(quote, SPAN(MARK GEMMA_QUOTE));
}

// ---- Lists

typedef struct {
  expr state;
  size_t parent;
  char byte;
} search_step;

// Appends a shortest text of `start`, by a breadth-first search.
static void append_example(expr_pool *pool, expr start, byte_array *out) {
  uint32_t visit = ++pool->visits;
  ARRAY(search_step) steps = {0};
  ARRAY_PUSH(&steps, (search_step){.state = start});
  size_t at = 0;
  for (; pool_ok(pool) && !is_nullable(pool, steps.items[at].state); at++) {
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
      expr_step step = expr_derive(pool, steps.items[at].state, byte);
      if (step.target && node_of(pool, step.target)->visit != visit) {
        node_of(pool, step.target)->visit = visit;
        ARRAY_PUSH(&steps, (search_step){step.target, at, (char)byte});
      }
      byte = step.high;
    }
  }
  if (!pool_ok(pool)) at = 0;
  for (size_t each = at; each; each = steps.items[each].parent) ARRAY_PUSH(out, '\0');
  for (size_t end = out->count; at; at = steps.items[at].parent) {
    out->items[--end] = steps.items[at].byte;
  }
  free(steps.items);
}

// Whether `item` has at least `count` different values, and at least one.
static bool has_values(expr_pool *pool, expr item, int32_t count) {
  expr seen = EXPR_NOTHING, left = item;
  for (; count > 1 && left; count--) {
    byte_array example = {0};
    append_example(pool, left, &example);
    if (pool_ok(pool)) seen = expr_or(pool, last_value(pool, span_of(&example)), seen);
    free(example.items);
    left = pool_ok(pool) ? expr_except(pool, item, seen) : EXPR_NOTHING;
  }
  return left;
}

// `item` and the rest of the list. `written` counts the items up to and including this one, and
// `seen` matches those before it.
static expr from_item(expr_pool *pool, int32_t list, expr item, expr seen, int32_t written) {
  unique_list rules = pool->unique_lists.items[list];
  expr more = EXPR_NOTHING;
  if (written < rules.max) {
    more = expr_concat(pool, expr_bytes(pool, ',', ','), expr_unsettled(pool, list, seen, written));
  }
  return SEQUENCE(pool, item, rules.space, written < rules.min ? more : expr_optional(pool, more));
}

expr expr_unique_items(expr_pool *pool, expr item, expr space, int32_t min, int32_t max) {
  item =
      expr_except(pool, item, expr_regex(pool, SPAN(AMBIGUOUS_NUMBER), REGEX_WHOLE, SPELLING_RAW));
  if (!has_values(pool, item, min)) return min ? EXPR_NOTHING : EXPR_EMPTY;
  ARRAY_PUSH(&pool->unique_lists, (unique_list){item, space, min, max});
  expr some = from_item(pool, (int32_t)pool->unique_lists.count - 1, item, EXPR_NOTHING, 1);
  return min ? some : expr_optional(pool, some);
}

// Subtracts the earlier values first, as all the tokens of a mask then share that result.
static expr next_item(expr_pool *pool, expr_shape shape, expr last) {
  unique_list rules = pool->unique_lists.items[shape.list];
  expr item = expr_except(pool, expr_except(pool, rules.item, shape.seen), last);
  expr seen = expr_or(pool, last, shape.seen);
  return expr_concat(pool, rules.space, from_item(pool, shape.list, item, seen, shape.written + 1));
}

static expr settle(expr_pool *pool, expr state, expr last) {
  if (!is_unsettled(pool, state)) return state;
  expr_shape shape = node_of(pool, state)->shape;
  if (shape.kind == KIND_UNSETTLED) return next_item(pool, shape, last);
  if (!pool_enter(pool)) return EXPR_NOTHING;
  expr left = settle(pool, shape.left, last);
  expr result = shape.kind == KIND_OR ? expr_or(pool, left, settle(pool, shape.right, last))
                                      : expr_concat(pool, left, shape.right);
  pool_leave(pool);
  return result;
}

expr expr_settle(expr_pool *pool, expr state, span reply) {
  if (!is_unsettled(pool, state)) return state;
  return settle(pool, state, last_value(pool, span_slice(reply, 0, reply.size - strlen(","))));
}
