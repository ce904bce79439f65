// A part without assertions becomes an expression as soon as it is read. Assertions (^, $, \b and
// lookaheads) depend on their neighbours, so the parts that hold them form a tree, which is then
// resolved from right to left.
#include "text/grammar/regex.h"

#include <ctype.h>

#include "base/numbers.h"
#include "text/grammar/regex_reader.h"

enum { GROUP_DEPTH_LIMIT = 100, UNROLL_LIMIT = 16 };

typedef enum {
  PART_PLAIN,
  PART_SEQUENCE,
  PART_CHOICE,
  PART_REPEAT,
  PART_START,
  PART_END,
  PART_BOUNDARY,
  PART_LOOKAHEAD,
} part_kind;

// Parts are named by their index, and 0 is none.
typedef struct {
  part_kind kind;
  expr plain;
  int last_child, previous;
  int32_t min, max;
  bool is_negated;
} part;

typedef struct {
  regex_reader reader;
  expr_pool *pool;
  spelling how;
  ARRAY(part) parts;
} parser;

// ---- Parsing

static int add_part(parser *self, part made) {
  if (!pool_spend(self->pool, 1)) regex_refuse(&self->reader, "it is too complex");
  ARRAY_PUSH(&self->parts, made);
  return (int)self->parts.count - 1;
}

static int add_list(parser *self, part_kind kind, int last) {
  expr whole = kind == PART_SEQUENCE ? EXPR_EMPTY : EXPR_NOTHING;
  for (int at = last; at; at = self->parts.items[at].previous) {
    part child = self->parts.items[at];
    if (child.kind != PART_PLAIN) return add_part(self, (part){kind, .last_child = last});
    whole = (kind == PART_SEQUENCE ? expr_concat : expr_or)(self->pool, child.plain, whole);
  }
  return add_part(self, (part){.plain = whole});
}

static int parse_choice(parser *self, int depth);

static int parse_group(parser *self, int depth) {
  regex_reader *reader = &self->reader;
  bool is_negated = regex_take(reader, "?!"), looks = is_negated || regex_take(reader, "?=");
  if (!looks && (regex_take(reader, "?<") || regex_take(reader, "?P<"))) {
    while (isalnum(regex_peek(reader)) || regex_peek(reader) == '_') reader->at++;
    if (!regex_take(reader, ">")) regex_refuse(reader, "lookbehind is not supported");
  } else if (!looks && !regex_take(reader, "?:") && regex_take(reader, "?")) {
    regex_refuse(reader, "flags are not supported");
  }
  if (depth >= GROUP_DEPTH_LIMIT) regex_refuse(reader, "its groups nest over 100 levels");
  int inner = parse_choice(self, depth + 1);
  if (!regex_take(reader, ")")) regex_refuse(reader, "a group is not closed");
  if (!looks) return inner;
  return add_part(self, (part){PART_LOOKAHEAD, .last_child = inner, .is_negated = is_negated});
}

static expr read_characters(parser *self, regex_reader *reader) {
  char_set set = {0};
  regex_read_characters(reader, &set);
  expr result = expr_characters(self->pool, &set, self->how);
  free(set.items);
  return result;
}

static int parse_atom(parser *self, int depth) {
  static const struct {
    const char *text;
    part made;
  } assertions[] = {
      {"^", {.kind = PART_START}},
      {"\\A", {.kind = PART_START}},
      {"$", {.kind = PART_END}},
      {"\\z", {.kind = PART_END}},
      {"\\Z", {.kind = PART_END}},
      {"\\b", {.kind = PART_BOUNDARY}},
      {"\\B", {.kind = PART_BOUNDARY, .is_negated = true}},
  };
  regex_reader *reader = &self->reader;
  for (size_t i = 0; i < COUNT_OF(assertions); i++) {
    if (regex_take(reader, assertions[i].text)) return add_part(self, assertions[i].made);
  }
  if (regex_take(reader, "(")) return parse_group(self, depth);
  return add_part(self, (part){.plain = read_characters(self, reader)});
}

static bool read_count(regex_reader *reader, int32_t *out) {
  if (!isdigit(regex_peek(reader))) return false;
  for (*out = 0; isdigit(regex_peek(reader)); reader->at++) {
    *out = MIN(*out * 10L + regex_peek(reader) - '0', UNBOUNDED - 1);
  }
  return true;
}

static bool read_quantifier(regex_reader *reader, part *out) {
  *out = (part){PART_REPEAT, .min = regex_peek(reader) == '+', .max = UNBOUNDED};
  if (regex_peek(reader) == '?') out->max = 1;
  if (regex_take(reader, "*") || regex_take(reader, "+") || regex_take(reader, "?")) return true;
  size_t start = reader->at;
  if (regex_take(reader, "{,")) regex_refuse(reader, "a count needs its least value, as in {0,5}");
  if (regex_take(reader, "{") && read_count(reader, &out->min)) {
    if (regex_take(reader, ",")) {
      read_count(reader, &out->max);
    } else {
      out->max = out->min;
    }
    if (out->min > out->max) regex_refuse(reader, "a count runs backwards");
    if (regex_take(reader, "}")) return true;
  }
  if (!reader->fault) reader->at = start;  // the brace is an ordinary character
  return false;
}

static int parse_repeat(parser *self, int depth) {
  regex_reader *reader = &self->reader;
  part repeat;
  if (read_quantifier(reader, &repeat)) regex_refuse(reader, "there is nothing to repeat");
  int body = parse_atom(self, depth);
  if (!read_quantifier(reader, &repeat)) return body;
  regex_take(reader, "?");  // laziness does not change what matches
  part *inner = &self->parts.items[body];
  if (inner->kind == PART_PLAIN) {
    inner->plain = expr_repeat(self->pool, inner->plain, repeat.min, repeat.max);
    return body;
  }
  if (repeat.max > UNROLL_LIMIT) {
    regex_refuse(reader, "an anchor or a lookahead may be repeated at most 16 times");
  }
  repeat.last_child = body;
  return add_part(self, repeat);
}

static int link_after(parser *self, int previous, int next) {
  self->parts.items[next].previous = previous;
  return next;
}

static int parse_choice(parser *self, int depth) {
  int last_branch = 0;
  do {
    int last = 0;
    for (int next; (next = regex_peek(&self->reader)) >= 0 && next != '|' && next != ')';) {
      last = link_after(self, last, parse_repeat(self, depth));
    }
    last_branch = link_after(self, last_branch, add_list(self, PART_SEQUENCE, last));
  } while (regex_take(&self->reader, "|"));
  return add_list(self, PART_CHOICE, last_branch);
}

// ---- Assertions

// What the rest of the text must match, for each kind of character before it: none, a word
// character or another.
enum { AFTER_NOTHING, AFTER_WORD, AFTER_OTHER, CONTEXTS };
typedef struct {
  expr after[CONTEXTS];
} rest;

static rest always(expr text) {
  return (rest){{text, text, text}};
}

static rest either(expr_pool *pool, rest left, rest right) {
  for (int i = 0; i < CONTEXTS; i++) left.after[i] = expr_or(pool, left.after[i], right.after[i]);
  return left;
}

static expr any_text(parser *self) {
  return expr_star(self->pool, expr_any_character(self->pool, self->how));
}

static expr word_character(parser *self) {
  return read_characters(self, &(regex_reader){self->pool, SPAN("\\w"), .at = 0});
}

static rest resolve_plain(parser *self, expr text, rest next) {
  expr_pool *pool = self->pool;
  expr after_word = next.after[AFTER_WORD], after_other = next.after[AFTER_OTHER];
  if (after_word == after_other && after_word == next.after[AFTER_NOTHING]) {
    return always(expr_concat(pool, text, after_word));
  }
  bool may_be_empty = is_nullable(pool, text);
  if (may_be_empty) text = expr_except(pool, text, EXPR_EMPTY);
  expr whole = expr_concat(pool, text, after_word);
  if (after_word != after_other) {
    expr ends_in_word = expr_concat(pool, any_text(self), word_character(self));
    whole = expr_or(pool, expr_concat(pool, expr_and(pool, text, ends_in_word), after_word),
                    expr_concat(pool, expr_except(pool, text, ends_in_word), after_other));
  }
  return may_be_empty ? either(pool, always(whole), next) : always(whole);
}

static rest resolve(parser *self, int index, rest next);

static rest resolve_assertion(parser *self, part given, rest next) {
  expr_pool *pool = self->pool;
  rest ahead = always(EXPR_EMPTY);
  if (given.kind == PART_LOOKAHEAD) ahead = resolve(self, given.last_child, always(any_text(self)));
  if (given.kind == PART_BOUNDARY) {
    ahead = always(expr_concat(pool, word_character(self), any_text(self)));
  }
  for (int i = 0; i < CONTEXTS; i++) {
    bool is_negated = given.is_negated != (given.kind == PART_BOUNDARY && i == AFTER_WORD);
    next.after[i] = (is_negated ? expr_except : expr_and)(pool, next.after[i], ahead.after[i]);
  }
  return next;
}

static rest resolve(parser *self, int index, rest next) {
  part given = self->parts.items[index];
  rest result = always(EXPR_NOTHING);
  if (!pool_spend(self->pool, 1)) return result;
  switch (given.kind) {
    case PART_PLAIN:
      return resolve_plain(self, given.plain, next);
    case PART_START:
      return (rest){{[AFTER_NOTHING] = next.after[AFTER_NOTHING]}};
    case PART_SEQUENCE:
      for (int at = given.last_child; at; at = self->parts.items[at].previous) {
        next = resolve(self, at, next);
      }
      return next;
    case PART_CHOICE:
      for (int at = given.last_child; at; at = self->parts.items[at].previous) {
        result = either(self->pool, resolve(self, at, next), result);
      }
      return result;
    case PART_REPEAT:
      result = next;
      for (int count = given.max; count > 0; count--) {
        result = resolve(self, given.last_child, result);
        if (count > given.min) result = either(self->pool, result, next);
      }
      return result;
    default:
      return resolve_assertion(self, given, next);
  }
}

static status parse(parser *self, regex_scope scope, expr *out) {
  add_part(self, (part){0});
  int root = parse_choice(self, 0);
  if (regex_peek(&self->reader) >= 0) regex_refuse(&self->reader, "a group is not opened");
  if (self->reader.fault) {
    return failure(STATUS_INVALID_ARGUMENT, "%s (at byte %zu)", self->reader.fault,
                   self->reader.fault_at);
  }
  expr margin = scope == REGEX_ANYWHERE ? any_text(self) : EXPR_EMPTY;
  *out = resolve_plain(self, margin, resolve(self, root, always(margin))).after[AFTER_NOTHING];
  return ok();
}

status regex_compile(expr_pool *pool, span pattern, regex_scope scope, spelling how, expr *out) {
  byte_array key = {0};
  ARRAY_APPEND(&key, ((char[]){'r', scope, how}), 3);
  append_span(&key, pattern);
  status result = ok();
  if (!pool_recall(pool, span_of(&key), out)) {
    parser self = {.reader = {.pool = pool, .pattern = pattern}, .pool = pool, .how = how};
    result = parse(&self, scope, out);
    if (result.code == STATUS_OK) pool_remember(pool, span_of(&key), *out);
    free(self.parts.items);
  }
  free(key.items);
  return result;
}

expr expr_regex(expr_pool *pool, span pattern, regex_scope scope, spelling how) {
  expr result;
  pool_fail(pool, regex_compile(pool, pattern, scope, how, &result));
  return result;
}
