// Regular expressions over bytes, with intersection and difference, matched by their Brzozowski
// derivatives: the derivative of an expression by a byte matches what may follow that byte.
//
// Expressions are interned in a pool, so equal ones have one id. Derivatives are memoized, so the
// ids are the states of a lazily built DFA. Every expression except EXPR_NOTHING matches some text,
// so a reply never runs into a dead end.
//
// Errors are sticky: once a limit is exceeded, the pool's `fault` is set, and later results are
// meaningless and are not memoized. So callers check once, at the end. A pool serves one thread at
// a time.
#pragma once

#include <jansson.h>

#include "text/grammar/grammar.h"

typedef int32_t expr;

enum { EXPR_NOTHING, EXPR_EMPTY };  // one never matches, and the other matches only ""
enum { UNBOUNDED = INT32_MAX };

typedef enum {
  KIND_CONSTANT,
  KIND_BYTES,  // one byte from `min` to `max`
  KIND_CONCAT,
  KIND_OR,
  KIND_AND,
  KIND_EXCEPT,
  KIND_REPEAT,     // `left`, `min` to `max` times
  KIND_MULTIPLE,   // see `expr_multiple`
  KIND_UNSETTLED,  // see text/grammar/unique_items.h
} expr_kind;

typedef struct {
  int32_t kind;
  union {
    expr left;
    int32_t divisor, list;
  };
  union {
    expr right, seen;
    int32_t min, remainder;
  };
  union {
    int32_t max, places;  // `places` is inverted bitwise once the decimal point has passed
    int32_t written;
  };
} expr_shape;

typedef enum { LIVENESS_UNKNOWN, LIVENESS_LIVE, LIVENESS_DEAD } liveness;

typedef struct {
  expr_shape shape;
  bool is_nullable : 1;   // it matches the empty text
  bool is_unsettled : 1;  // it starts with a KIND_UNSETTLED
  uint8_t liveness;       // whether it matches any text
  uint16_t distance;      // about how long its shortest text is, to guide searches
  int32_t edges;          // the first of its known derivatives, or 0
  uint32_t visit;         // the last search that visited it
  int32_t row;            // in the table of text/grammar/masks.c, or 0
} expr_node;

// The derivative by each byte from `low` to `high`.
typedef struct {
  expr target;
  uint8_t low, high;
} expr_step;

typedef struct {
  expr_step step;
  int32_t next;
} expr_edge;

typedef ARRAY(expr) expr_list;

typedef struct {
  expr item, space;
  int32_t min, max;
} unique_list;

typedef struct {
  ARRAY(expr_node) nodes;
  ARRAY(expr_edge) edges;
  ARRAY(unique_list) unique_lists;
  expr *table;  // open addressing, by shape
  size_t table_size;
  uint64_t seed;
  uint32_t visits;
  expr_list alternatives;  // a stack, for the derivatives in progress
  json_t *memo;
  size_t borrowed_bytes;  // memory elsewhere that counts against `byte_limit`

  // The current task.
  grammar_cancel cancel;
  size_t byte_limit;
  int64_t work, next_check;
  int depth;
  status fault;  // RESOURCE_EXHAUSTED past the limit of memory
} expr_pool;

// ---- The pool and its limits

void pool_init(expr_pool *pool);
void pool_deinit(expr_pool *pool);

// Starts a task: clears the fault and the count of work.
void pool_begin(expr_pool *pool, grammar_cancel cancel, size_t byte_limit);
// Empties the pool, and starts the task over.
void pool_restart(expr_pool *pool);
size_t pool_bytes(const expr_pool *pool);

// Sets the pool's fault, unless it already has one or `fault` is OK.
void pool_fail(expr_pool *pool, status fault);
static inline bool pool_ok(const expr_pool *pool) {
  return pool->fault.code == STATUS_OK;
}

// These count work and memory against the limits, and return `pool_ok`. A unit of work is about one
// hash look-up.
bool pool_spend(expr_pool *pool, size_t work);
bool pool_borrow(expr_pool *pool, size_t size_bytes);

// Guards a recursion. After true, the caller ends with `pool_leave`.
bool pool_enter(expr_pool *pool);
static inline void pool_leave(expr_pool *pool) {
  pool->depth--;
}

// A memo table for results that a compile needs more than once. `pool_forget` ends the compile: it
// clears the table and `borrowed_bytes`.
bool pool_recall(expr_pool *pool, span key, expr *out);
expr pool_remember(expr_pool *pool, span key, expr result);
void pool_forget(expr_pool *pool);

// Valid until the next expression is made.
static inline expr_node *node_of(const expr_pool *pool, expr id) {
  return &pool->nodes.items[id];
}

static inline bool is_nullable(const expr_pool *pool, expr id) {
  return node_of(pool, id)->is_nullable;
}

static inline bool is_unsettled(const expr_pool *pool, expr id) {
  return node_of(pool, id)->is_unsettled;
}

// ---- Expressions. Long chains of `expr_concat` and `expr_or` must grow from right to left.

expr expr_bytes(expr_pool *pool, int low, int high);
expr expr_literal(expr_pool *pool, span text);
expr expr_concat(expr_pool *pool, expr left, expr right);
expr expr_or(expr_pool *pool, expr left, expr right);
expr expr_repeat(expr_pool *pool, expr body, int32_t min, int32_t max);
expr expr_and(expr_pool *pool, expr left, expr right);
expr expr_except(expr_pool *pool, expr left, expr right);

static inline expr expr_optional(expr_pool *pool, expr body) {
  return expr_repeat(pool, body, 0, 1);
}

static inline expr expr_star(expr_pool *pool, expr body) {
  return expr_repeat(pool, body, 0, UNBOUNDED);
}

expr expr_sequence(expr_pool *pool, const expr *parts, size_t count);
#define SEQUENCE(pool, ...) \
  expr_sequence(pool, (expr[]){__VA_ARGS__}, sizeof((expr[]){__VA_ARGS__}) / sizeof(expr))

// For qsort: texts in the order of their bytes.
int compare_texts(const void *left, const void *right);
size_t common_prefix_size(span left, span right);

// Any of the texts, as a trie. It sorts them.
expr expr_literals(expr_pool *pool, span *texts, size_t count);

// The texts of `within` that do not hold a match of `part`.
expr expr_without(expr_pool *pool, expr within, expr part);

// The numbers from `low` to `high`, written with a fixed count of digits in `base`. The first digit
// is worth `unit`. `first` gives the expression for a range of that digit, and `rest` for a range
// of a later one.
typedef expr digit_writer(expr_pool *pool, int low, int high);
expr expr_digits(expr_pool *pool, int low, int high, int unit, int base, digit_writer *first,
                 digit_writer *rest);

// For "multipleOf": the rest of an unsigned decimal number which, times 10^places, is a multiple of
// `divisor`. `remainder` is that of the digits so far. Use it only as the right operand of
// `expr_and`.
expr expr_multiple(expr_pool *pool, int32_t divisor, int32_t remainder, int32_t places);

// What follows a comma in one of the pool's `unique_lists`, after `written` items. `seen` matches
// all but the last of those items. Use it only directly after that comma.
expr expr_unsettled(expr_pool *pool, int32_t list, expr seen, int32_t written);

// An intersection or a difference, without the check that it matches any text.
expr expr_unchecked(expr_pool *pool, expr_kind kind, expr left, expr right);

// ---- Matching

expr_step expr_derive(expr_pool *pool, expr from, uint8_t byte);
expr expr_after(expr_pool *pool, expr from, span text);
bool expr_matches(expr_pool *pool, expr whole, span text);
