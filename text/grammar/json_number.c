#include "text/grammar/json_number.h"

#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "text/grammar/regex.h"

enum { INTEGER_DIGIT_LIMIT = 300, LEAST_EXPONENT = -324 };

// mantissa × 10^exponent, where the mantissa is "d" or "d.ddd".
typedef struct {
  char mantissa[32];
  int exponent;
} scientific;

static scientific shortest_form(double value) {
  scientific form;
  for (int places = 0; places < 17; places++) {
    snprintf(form.mantissa, sizeof form.mantissa, "%.*e", places, fabs(value));
    if (strtod(form.mantissa, NULL) == fabs(value)) break;
  }
  char *letter = strchr(form.mantissa, 'e');
  form.exponent = (int)strtol(letter + 1, NULL, 10);
  *letter = '\0';
  return form;
}

static int places_of(double value) {
  scientific form = shortest_form(value);
  return MAX(MAX((int)strlen(form.mantissa) - 2, 0) - form.exponent, 0);
}

void append_number(byte_array *out, long double value) {
  int places = value == truncl(value) ? 0 : places_of((double)value);
  char *text = format_string("%.*Lf", places, value + 0);  // adding 0 turns -0 into 0
  append_span(out, span_of_text(text));
  free(text);
}

bool divisor_of(double value, divisor *out) {
  int places = places_of(value);
  if (value <= 0 || places > DIVISOR_PLACES_LIMIT) return false;
  double units = round(value * pow(10, places));
  if (units > DIVISOR_LIMIT) return false;
  *out = (divisor){(int32_t)units, places};
  return true;
}

static expr pattern(expr_pool *pool, const char *text) {
  return expr_regex(pool, span_of_text(text), REGEX_WHOLE, SPELLING_RAW);
}

// ---- Numbers without a sign

typedef enum { AT_LEAST, AT_MOST } side;

// The digit strings on the `wanted` side of `bound`, compared digit by digit. That is their numeric
// order if their integer parts are equally long.
static expr beside_digits(expr_pool *pool, span bound, side wanted) {
  expr anything = pattern(pool, "[0-9.]*");
  expr result = wanted == AT_LEAST ? anything : pattern(pool, "[0.]*");
  while (bound.size) {
    char digit = bound.bytes[--bound.size];
    result = expr_concat(pool, expr_bytes(pool, digit, digit), result);
    if (wanted == AT_MOST) result = expr_or(pool, EXPR_EMPTY, result);
    if (digit == '.') continue;
    expr other =
        wanted == AT_LEAST ? expr_bytes(pool, digit + 1, '9') : expr_bytes(pool, '0', digit - 1);
    result = expr_or(pool, expr_concat(pool, other, anything), result);
  }
  return result;
}

static expr with_digits(expr_pool *pool, int least, int most, expr fraction) {
  if (least > most) return EXPR_NOTHING;
  expr later = expr_repeat(pool, expr_bytes(pool, '0', '9'), least - 1, most - 1);
  expr integer = expr_concat(pool, expr_bytes(pool, '1', '9'), later);
  if (least == 1) integer = expr_or(pool, expr_bytes(pool, '0', '0'), integer);
  return expr_concat(pool, integer, fraction);
}

static expr beside(expr_pool *pool, long double bound, side wanted, expr fraction) {
  byte_array text = {0};
  append_number(&text, bound);
  pool_spend(pool, 256);
  const char *point = span_find(span_of(&text), ".");
  int length = (int)(point ? (size_t)(point - text.items) : text.count);
  expr equally_long = expr_and(pool, with_digits(pool, length, length, fraction),
                               beside_digits(pool, span_of(&text), wanted));
  free(text.items);
  return expr_or(pool, equally_long,
                 wanted == AT_LEAST ? with_digits(pool, length + 1, INTEGER_DIGIT_LIMIT, fraction)
                                    : with_digits(pool, 1, length - 1, fraction));
}

static expr positional(expr_pool *pool, long double low, long double high, expr fraction) {
  expr result = isinf(high) ? with_digits(pool, 1, INTEGER_DIGIT_LIMIT, fraction)
                            : beside(pool, high, AT_MOST, fraction);
  return low ? expr_and(pool, result, beside(pool, low, AT_LEAST, fraction)) : result;
}

static expr decimal_digit(expr_pool *pool, int low, int high) {
  return expr_bytes(pool, '0' + low, '0' + high);
}

// The exponents from `low` to `high`, without a sign, in one to three digits.
static expr exponent_sizes(expr_pool *pool, int low, int high) {
  expr result = EXPR_NOTHING;
  for (int unit = 1; unit <= 100; unit *= 10) {
    expr digits =
        expr_digits(pool, low, MIN(high, 10 * unit - 1), unit, 10, decimal_digit, decimal_digit);
    result = expr_or(pool, digits, result);
  }
  return result;
}

static expr exponents(expr_pool *pool, int low, int high) {
  expr up = expr_concat(pool, pattern(pool, "[eE]\\+?"), exponent_sizes(pool, MAX(low, 0), high));
  expr down = expr_concat(pool, pattern(pool, "[eE]-"), exponent_sizes(pool, MAX(-high, 1), -low));
  return expr_or(pool, up, down);
}

static expr with_exponent(expr_pool *pool, double low, double high) {
  if (!high) return EXPR_NOTHING;
  scientific least = low ? shortest_form(low) : (scientific){"1", LEAST_EXPONENT};
  scientific most = isinf(high) ? (scientific){"1", INTEGER_DIGIT_LIMIT} : shortest_form(high);
  expr any = pattern(pool, "[1-9](\\.[0-9]+)?");
  expr first = expr_and(pool, any, beside_digits(pool, span_of_text(least.mantissa), AT_LEAST));
  expr last = expr_and(pool, any, beside_digits(pool, span_of_text(most.mantissa), AT_MOST));
  if (least.exponent == most.exponent) first = last = expr_and(pool, first, last);
  return expr_or(
      pool, expr_concat(pool, any, exponents(pool, least.exponent + 1, most.exponent - 1)),
      expr_or(pool, expr_concat(pool, first, exponents(pool, least.exponent, least.exponent)),
              expr_concat(pool, last, exponents(pool, most.exponent, most.exponent))));
}

static expr magnitudes(expr_pool *pool, const number_rules *rules, long double low,
                       long double high, bool are_integers) {
  if (low > high || low >= 1e300) return EXPR_NOTHING;
  if (high >= 1e300) high = INFINITY;
  expr result = positional(pool, low, high, are_integers ? EXPR_EMPTY : pattern(pool, "\\.[0-9]+"));
  for (size_t i = 0; i < rules->divisors.count; i++) {
    divisor each = rules->divisors.items[i];
    result = expr_and(pool, result, expr_multiple(pool, each.units, 0, each.places));
  }
  if (are_integers || rules->divisors.count) return result;
  return expr_or(pool, result, with_exponent(pool, (double)low, (double)high));
}

// ---- Signs

// The least integer, or double, that the bound allows.
static long double least_allowed(number_bound bound, bool is_integer) {
  if (isinf(bound.value)) return bound.value;
  // Past 64 bits the schema's number was rounded to a double, perhaps out of the true range. Past
  // 2^53 a double's shortest text is rounded too. Such a bound moves inwards by one double.
  bool is_rounded = fabsl(bound.value) > 0x1p63L || (!is_integer && fabsl(bound.value) > 0x1p53L);
  if (is_integer && !is_rounded) {
    return bound.is_exclusive ? floorl(bound.value) + 1 : ceill(bound.value);
  }
  double nearest = (double)bound.value;
  return bound.is_exclusive || is_rounded ? nextafter(nearest, INFINITY) : nearest;
}

static expr signed_numbers(expr_pool *pool, const number_rules *rules, bool are_integers) {
  number_bound mirrored = {-rules->max.value, rules->max.is_exclusive};
  long double low = least_allowed(rules->min, are_integers);
  long double high = -least_allowed(mirrored, are_integers);
  expr result = magnitudes(pool, rules, MAX(low, 0), high, are_integers);
  if (low >= 0) return result;
  expr negative = magnitudes(pool, rules, MAX(-high, are_integers), -low, are_integers);
  return expr_or(pool, expr_concat(pool, expr_bytes(pool, '-', '-'), negative), result);
}

expr expr_number(expr_pool *pool, const number_rules *rules) {
  expr integers = signed_numbers(pool, rules, true);
  if (rules->only_integers) return integers;
  return expr_or(pool, integers, signed_numbers(pool, rules, false));
}
