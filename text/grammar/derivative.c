// Derivatives of expressions, and the search that finds whether an intersection matches anything.
#include "base/numbers.h"
#include "text/grammar/expr.h"

// ---- Unions. Equal sets of alternatives must get one id, or the DFA would grow without end.

// An alternative, as `head` followed by `tail` from `min` to `max` times.
typedef struct {
  expr tail, head;
  int32_t min, max;
} alternative;

static alternative split(const expr_pool *pool, expr whole) {
  expr_shape shape = node_of(pool, whole)->shape;
  alternative parts = {whole, EXPR_EMPTY, 1, 1};
  if (shape.kind == KIND_CONCAT) parts = (alternative){shape.right, shape.left, 1, 1};
  shape = node_of(pool, parts.tail)->shape;
  if (shape.kind != KIND_REPEAT) return parts;
  return (alternative){shape.left, parts.head, shape.min, shape.max};
}

static int compare_alternatives(const void *left, const void *right) {
  const alternative *a = left, *b = right;
  if (a->tail != b->tail) return a->tail - b->tail;
  if (a->head != b->head) return a->head - b->head;
  return a->min != b->min ? a->min - b->min : a->max - b->max;
}

// x·r{2,5} | x·r{4,9} is x·r{2,9}. This keeps the states of (\w+\s?){1,200} small.
static size_t merge_counts(alternative *sorted, size_t count) {
  size_t kept = 1;
  for (size_t i = 1; i < count; i++) {
    alternative *last = &sorted[kept - 1], next = sorted[i];
    if (last->tail == next.tail && last->head == next.head && next.min - 1 <= last->max) {
      last->max = MAX(last->max, next.max);
    } else {
      sorted[kept++] = next;
    }
  }
  return kept;
}

// x·t | y·t becomes (x|y)·t, so that the counts in x and y can merge. A tail with an upper count is
// left to `merge_counts`.
static bool share_tail(alternative a, alternative b) {
  return a.tail == b.tail && a.min == b.min && a.max == b.max && (a.max == 1 || a.max == UNBOUNDED);
}

static void push_alternatives(expr_pool *pool, expr list) {
  for (; node_of(pool, list)->shape.kind == KIND_OR; list = node_of(pool, list)->shape.right) {
    if (!pool_spend(pool, 1)) return;
    ARRAY_PUSH(&pool->alternatives, node_of(pool, list)->shape.left);
  }
  if (list) ARRAY_PUSH(&pool->alternatives, list);
}

// Pops the alternatives from `base` on, and returns their union in canonical form.
static expr pop_union(expr_pool *pool, size_t base) {
  size_t count = pool->alternatives.count - base;
  pool->alternatives.count = base;
  if (count <= 1) return count ? pool->alternatives.items[base] : EXPR_NOTHING;
  if (!pool_spend(pool, 4 * count) || !pool_enter(pool)) return EXPR_NOTHING;
  alternative *parts = NEW_ARRAY(alternative, count);
  for (size_t i = 0; i < count; i++) parts[i] = split(pool, pool->alternatives.items[base + i]);
  qsort(parts, count, sizeof *parts, compare_alternatives);
  count = merge_counts(parts, count);
  expr result = EXPR_NOTHING;
  for (size_t i = 0; i < count; i++) {
    alternative part = parts[i];
    if (i + 1 < count && share_tail(part, parts[i + 1])) {
      push_alternatives(pool, part.head);
      while (i + 1 < count && share_tail(part, parts[i + 1]))
        push_alternatives(pool, parts[++i].head);
      part.head = pop_union(pool, base);
    }
    expr tail = expr_repeat(pool, part.tail, part.min, part.max);
    result = expr_or(pool, expr_concat(pool, part.head, tail), result);
  }
  free(parts);
  pool_leave(pool);
  return result;
}

// ---- Derivatives. Each function narrows `step` to the bytes for which its result holds.

static bool is_within(expr_step *step, int byte, int low, int high) {
  if (byte < low) {
    step->high = MIN(step->high, low - 1);
  } else if (byte > high) {
    step->low = MAX(step->low, high + 1);
  } else {
    step->low = MAX(step->low, low);
    step->high = MIN(step->high, high);
  }
  return low <= byte && byte <= high;
}

static expr derive_part(expr_pool *pool, expr from, uint8_t byte, expr_step *step) {
  expr_step part = expr_derive(pool, from, byte);
  is_within(step, byte, part.low, part.high);
  return part.target;
}

// Derives a union or a concatenation. Chains are long on the right, so that side takes a loop and
// not recursion.
static expr derive_chain(expr_pool *pool, expr from, uint8_t byte, expr_step *step) {
  size_t base = pool->alternatives.count;
  while (from && pool_spend(pool, 1)) {
    expr_shape shape = node_of(pool, from)->shape;
    bool is_chain = shape.kind == KIND_OR || shape.kind == KIND_CONCAT;
    expr first = derive_part(pool, is_chain ? shape.left : from, byte, step);
    if (shape.kind == KIND_CONCAT) first = expr_concat(pool, first, shape.right);
    bool goes_on = shape.kind == KIND_OR || (is_chain && is_nullable(pool, shape.left));
    from = goes_on ? shape.right : EXPR_NOTHING;
    if (!from && pool->alternatives.count == base) return first;
    push_alternatives(pool, first);
  }
  return pop_union(pool, base);
}

static expr derive_multiple(expr_pool *pool, expr_shape shape, uint8_t byte, expr_step *step) {
  if (shape.places >= 0 && is_within(step, byte, '.', '.')) {
    return expr_multiple(pool, shape.divisor, shape.remainder, ~shape.places);
  }
  bool is_past_places = shape.places == ~0;
  if (!is_within(step, byte, '0', is_past_places ? '0' : '9')) return EXPR_NOTHING;
  is_within(step, byte, byte, byte);
  if (is_past_places) return expr_multiple(pool, shape.divisor, shape.remainder, shape.places);
  return expr_multiple(pool, shape.divisor, (shape.remainder * 10 + byte - '0') % shape.divisor,
                       shape.places + (shape.places < 0));
}

static expr derive_pair(expr_pool *pool, expr_shape shape, uint8_t byte, expr_step *step) {
  expr left = derive_part(pool, shape.left, byte, step);
  if (!left) return EXPR_NOTHING;
  return expr_unchecked(pool, shape.kind, left, derive_part(pool, shape.right, byte, step));
}

// ---- Liveness: whether an intersection or a difference matches any text

typedef struct {
  expr state;
  int32_t parent;  // an index among the visited, or -1
} visited_state;

typedef struct {
  ARRAY(visited_state) visited;
  ARRAY(int32_t) pending;
  uint32_t visit;
} search;

// Returns whether some byte leads to a state that is known to be live. If none does, pushes the new
// states, with the one that seems closest to a match on top.
static bool expand(expr_pool *pool, search *self, int32_t index) {
  expr_shape shape = node_of(pool, self->visited.items[index].state)->shape;
  int nearest = INT32_MAX;
  for (int byte = 0; byte <= UINT8_MAX; byte++) {
    expr_step step = {.high = UINT8_MAX};
    expr next = derive_pair(pool, shape, byte, &step);
    byte = step.high;
    expr_node *node = node_of(pool, next);
    if (node->liveness == LIVENESS_LIVE) return true;
    if (node->liveness == LIVENESS_DEAD || node->visit == self->visit) continue;
    node->visit = self->visit;
    ARRAY_PUSH(&self->pending, (int32_t)self->visited.count);
    ARRAY_PUSH(&self->visited, (visited_state){next, index});
    int32_t *top = &self->pending.items[self->pending.count - 1], newest = *top;
    if (node->distance < nearest) {
      nearest = node->distance;
    } else {
      top[0] = top[-1];
      top[-1] = newest;
    }
  }
  return false;
}

// Looks depth first for a text that `start` matches.
static void find_liveness(expr_pool *pool, expr start) {
  search self = {.visit = ++pool->visits};
  ARRAY_PUSH(&self.visited, (visited_state){start, -1});
  ARRAY_PUSH(&self.pending, 0);
  int32_t found = -1;
  while (found < 0 && self.pending.count && pool_ok(pool)) {
    int32_t index = self.pending.items[--self.pending.count];
    if (expand(pool, &self, index)) found = index;
  }
  for (size_t i = 0; pool_ok(pool) && found < 0 && i < self.visited.count; i++) {
    node_of(pool, self.visited.items[i].state)->liveness = LIVENESS_DEAD;
  }
  for (; pool_ok(pool) && found >= 0; found = self.visited.items[found].parent) {
    node_of(pool, self.visited.items[found].state)->liveness = LIVENESS_LIVE;
  }
  free(self.visited.items);
  free(self.pending.items);
}

static expr if_live(expr_pool *pool, expr id) {
  if (node_of(pool, id)->liveness == LIVENESS_UNKNOWN) find_liveness(pool, id);
  return node_of(pool, id)->liveness == LIVENESS_LIVE ? id : EXPR_NOTHING;
}

expr expr_and(expr_pool *pool, expr left, expr right) {
  return if_live(pool, expr_unchecked(pool, KIND_AND, left, right));
}

expr expr_except(expr_pool *pool, expr left, expr right) {
  return if_live(pool, expr_unchecked(pool, KIND_EXCEPT, left, right));
}

// ---- Matching

static expr derive_anew(expr_pool *pool, expr from, uint8_t byte, expr_step *step) {
  expr_shape shape = node_of(pool, from)->shape;
  switch (shape.kind) {
    case KIND_REPEAT: {
      expr first = derive_part(pool, shape.left, byte, step);
      if (!first) return EXPR_NOTHING;
      int32_t max = shape.max - (shape.max != UNBOUNDED);
      return expr_concat(pool, first, expr_repeat(pool, shape.left, MAX(shape.min - 1, 0), max));
    }
    case KIND_MULTIPLE:
      return derive_multiple(pool, shape, byte, step);
    case KIND_AND:
    case KIND_EXCEPT:
      return if_live(pool, derive_pair(pool, shape, byte, step));
    default:
      return derive_chain(pool, from, byte, step);
  }
}

expr_step expr_derive(expr_pool *pool, expr from, uint8_t byte) {
  expr_step step = {.high = UINT8_MAX};
  const expr_node *node = node_of(pool, from);
  if (node->shape.kind == KIND_CONSTANT || !pool_spend(pool, 1)) return step;
  // What starts with one byte is quicker to derive than to look up.
  bool is_concat = node->shape.kind == KIND_CONCAT;
  const expr_shape *first = &node_of(pool, is_concat ? node->shape.left : from)->shape;
  if (first->kind == KIND_BYTES) {
    if (is_within(&step, byte, first->min, first->max)) {
      step.target = is_concat ? node->shape.right : EXPR_EMPTY;
    }
    return step;
  }
  for (int32_t at = node->edges; at; at = pool->edges.items[at].next) {
    pool->work++;
    expr_step known = pool->edges.items[at].step;
    if (known.low <= byte && byte <= known.high) return known;
  }
  if (!pool_enter(pool)) return step;
  expr target = derive_anew(pool, from, byte, &step);
  pool_leave(pool);
  if (!pool_ok(pool)) return step;
  step.target = target;
  ARRAY_PUSH(&pool->edges, (expr_edge){step, node_of(pool, from)->edges});
  node_of(pool, from)->edges = (int32_t)pool->edges.count - 1;
  return step;
}

expr expr_after(expr_pool *pool, expr from, span text) {
  for (size_t i = 0; i < text.size && from; i++) {
    from = expr_derive(pool, from, text.bytes[i]).target;
  }
  return from;
}

bool expr_matches(expr_pool *pool, expr whole, span text) {
  return is_nullable(pool, expr_after(pool, whole, text));
}
