// Expressions for the JSON numbers that satisfy a schema's bounds and "multipleOf".
#pragma once

#include "text/grammar/expr.h"

// A long double holds every 64-bit integer exactly. A missing bound is infinite.
typedef struct {
  long double value;
  bool is_exclusive;
} number_bound;

// units / 10^places
typedef struct {
  int32_t units, places;
} divisor;

typedef struct {
  number_bound min, max;
  bool only_integers;
  ARRAY(divisor) divisors;
} number_rules;

enum { DIVISOR_LIMIT = 100000, DIVISOR_PLACES_LIMIT = 18 };

// False if `value` is not above zero, or is past those limits.
bool divisor_of(double value, divisor *out);

// Each matched number satisfies the rules both as written and after rounding to a double. An
// integer has no point or exponent, and no number is larger than 1e300.
expr expr_number(expr_pool *pool, const number_rules *rules);

// The shortest text without an exponent that reads back as `value`.
void append_number(byte_array *out, long double value);
