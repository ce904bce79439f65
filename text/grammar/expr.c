// Makes expressions, each in its simplest form.
#include "text/grammar/expr.h"

#include <xxhash.h>

#include "base/numbers.h"

static expr *find_slot(const expr_pool *pool, const expr_shape *shape) {
  size_t mask = pool->table_size - 1;
  for (size_t at = XXH3_64bits_withSeed(shape, sizeof *shape, pool->seed);; at++) {
    expr *slot = &pool->table[at & mask];
    if (!*slot || memcmp(&node_of(pool, *slot)->shape, shape, sizeof *shape) == 0) return slot;
  }
}

static void grow_table(expr_pool *pool) {
  free(pool->table);
  pool->table_size = MAX(2 * pool->table_size, 256);
  pool->table = NEW_ARRAY(expr, pool->table_size);
  for (expr id = EXPR_EMPTY + 1; id < (expr)pool->nodes.count; id++) {
    *find_slot(pool, &node_of(pool, id)->shape) = id;
  }
}

static bool starts_unsettled(const expr_pool *pool, expr_shape shape) {
  if (shape.kind != KIND_CONCAT && shape.kind != KIND_OR) return shape.kind == KIND_UNSETTLED;
  return is_unsettled(pool, shape.left) ||
         (shape.kind == KIND_OR && is_unsettled(pool, shape.right));
}

static expr intern(expr_pool *pool, expr_shape shape, bool nullable, int64_t distance) {
  if (!pool_spend(pool, 1)) return EXPR_NOTHING;
  if (2 * pool->nodes.count >= pool->table_size) grow_table(pool);
  expr *slot = find_slot(pool, &shape);
  if (*slot) return *slot;
  bool needs_search = !nullable && (shape.kind == KIND_AND || shape.kind == KIND_EXCEPT);
  bool unsettled = starts_unsettled(pool, shape);
  ARRAY_PUSH(&pool->nodes, (expr_node){.shape = shape,
                                       .is_unsettled = unsettled,
                                       .is_nullable = nullable,
                                       .liveness = needs_search ? LIVENESS_UNKNOWN : LIVENESS_LIVE,
                                       .distance = MIN(distance, UINT16_MAX)});
  return *slot = (expr)pool->nodes.count - 1;
}

static int64_t distance_of(const expr_pool *pool, expr id) {
  return node_of(pool, id)->distance;
}

expr expr_bytes(expr_pool *pool, int low, int high) {
  if (low > high) return EXPR_NOTHING;
  return intern(pool, (expr_shape){KIND_BYTES, .min = low, .max = high}, false, 1);
}

expr expr_concat(expr_pool *pool, expr left, expr right) {
  if (!left || !right) return EXPR_NOTHING;
  if (left == EXPR_EMPTY) return right;
  if (right == EXPR_EMPTY) return left;
  return intern(pool, (expr_shape){KIND_CONCAT, .left = left, .right = right},
                is_nullable(pool, left) && is_nullable(pool, right),
                distance_of(pool, left) + distance_of(pool, right));
}

expr expr_or(expr_pool *pool, expr left, expr right) {
  if (!left || left == right) return right;
  if (!right) return left;
  return intern(pool, (expr_shape){KIND_OR, .left = left, .right = right},
                is_nullable(pool, left) || is_nullable(pool, right),
                MIN(distance_of(pool, left), distance_of(pool, right)));
}

expr expr_repeat(expr_pool *pool, expr body, int32_t min, int32_t max) {
  if (min > max || (!body && min)) return EXPR_NOTHING;
  if (!max || !body || body == EXPR_EMPTY) return EXPR_EMPTY;
  if (is_nullable(pool, body)) min = 0;
  if (max == 1 && (min == 1 || is_nullable(pool, body))) return body;
  return intern(pool, (expr_shape){KIND_REPEAT, .left = body, .min = min, .max = max}, !min,
                min * distance_of(pool, body));
}

expr expr_unchecked(expr_pool *pool, expr_kind kind, expr left, expr right) {
  bool is_and = kind == KIND_AND;
  bool nullable = is_nullable(pool, left) && is_nullable(pool, right) == is_and;
  if (!left) return EXPR_NOTHING;
  if (!right) return is_and ? EXPR_NOTHING : left;
  if (left == right) return is_and ? left : EXPR_NOTHING;
  if (left == EXPR_EMPTY || (is_and && right == EXPR_EMPTY)) {
    return nullable ? EXPR_EMPTY : EXPR_NOTHING;
  }
  return intern(pool, (expr_shape){kind, .left = left, .right = right}, nullable,
                distance_of(pool, left) + (is_and ? distance_of(pool, right) : !nullable));
}

expr expr_multiple(expr_pool *pool, int32_t divisor, int32_t remainder, int32_t places) {
  int64_t scaled = remainder, reach = 1;  // the digits to come can add anything below `reach`
  for (int i = 0; i < (places < 0 ? ~places : places); i++) {
    scaled = scaled * 10 % divisor;
    reach = MIN(reach * 10, divisor);
  }
  bool nullable = !scaled;
  int distance = !nullable;
  for (; scaled && divisor - scaled >= reach; distance++) {
    if (places < 0) return EXPR_NOTHING;
    scaled = scaled * 10 % divisor;
    reach *= 10;
  }
  expr_shape shape = {KIND_MULTIPLE, .divisor = divisor, .remainder = remainder, .places = places};
  return intern(pool, shape, nullable, distance);
}

expr expr_unsettled(expr_pool *pool, int32_t list, expr seen, int32_t written) {
  expr_shape shape = {KIND_UNSETTLED, .list = list, .seen = seen, .written = written};
  return intern(pool, shape, false, 1);
}

expr expr_sequence(expr_pool *pool, const expr *parts, size_t count) {
  expr result = EXPR_EMPTY;
  while (count) result = expr_concat(pool, parts[--count], result);
  return result;
}

static expr prefixed(expr_pool *pool, span text, expr rest) {
  while (text.size) {
    uint8_t byte = text.bytes[--text.size];
    rest = expr_concat(pool, expr_bytes(pool, byte, byte), rest);
  }
  return rest;
}

expr expr_literal(expr_pool *pool, span text) {
  return prefixed(pool, text, EXPR_EMPTY);
}

size_t common_prefix_size(span left, span right) {
  size_t size = 0;
  while (size < left.size && size < right.size && left.bytes[size] == right.bytes[size]) size++;
  return size;
}

int compare_texts(const void *left, const void *right) {
  span a = *(const span *)left, b = *(const span *)right;
  size_t at = common_prefix_size(a, b);
  return (at < a.size ? (uint8_t)a.bytes[at] : -1) - (at < b.size ? (uint8_t)b.bytes[at] : -1);
}

// The texts are sorted, and agree on their first `from` bytes, which are left out.
static expr trie(expr_pool *pool, const span *texts, size_t count, size_t from) {
  if (!pool_enter(pool)) return EXPR_NOTHING;
  size_t fork = common_prefix_size(texts[0], texts[count - 1]);
  pool_spend(pool, count + fork / 16);
  expr rest = EXPR_NOTHING;
  size_t end = count;
  while (end && texts[end - 1].size > fork) {
    size_t start = end - 1;
    while (start && texts[start - 1].size > fork &&
           texts[start - 1].bytes[fork] == texts[start].bytes[fork]) {
      start--;
    }
    rest = expr_or(pool, trie(pool, texts + start, end - start, fork), rest);
    end = start;
  }
  if (end) rest = expr_or(pool, EXPR_EMPTY, rest);
  pool_leave(pool);
  return fork > from ? prefixed(pool, span_slice(texts[0], from, fork), rest) : rest;
}

expr expr_literals(expr_pool *pool, span *texts, size_t count) {
  if (!count) return EXPR_NOTHING;
  qsort(texts, count, sizeof *texts, compare_texts);
  return trie(pool, texts, count, 0);
}

expr expr_without(expr_pool *pool, expr within, expr part) {
  expr anything = expr_star(pool, expr_bytes(pool, 0, UINT8_MAX));
  return expr_except(pool, within, SEQUENCE(pool, anything, part, anything));
}

expr expr_digits(expr_pool *pool, int low, int high, int unit, int base, digit_writer *first,
                 digit_writer *rest) {
  if (low > high) return EXPR_NOTHING;
  if (unit == 1) return first(pool, low, high);
  // The range is cut where it stops covering all the later digits.
  int head_end = MIN(high + 1, ROUND_UP(low, unit));
  int tail_start = MAX(head_end, (high + 1) / unit * unit);
  int cuts[] = {low, head_end, tail_start, high + 1};
  expr result = EXPR_NOTHING;
  for (int i = 0; i < 3; i++) {
    int from = cuts[i], to = cuts[i + 1] - 1;
    if (from > to) continue;
    expr later = expr_digits(pool, from % unit, to % unit, unit / base, base, rest, rest);
    result = expr_or(pool, expr_concat(pool, first(pool, from / unit, to / unit), later), result);
  }
  return result;
}
