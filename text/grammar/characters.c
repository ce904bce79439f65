#include "text/grammar/characters.h"

#include <pthread.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "text/json_escape.h"

enum {
  HIGH_SURROGATE = 0xD800,
  LOW_SURROGATE = 0xDC00,
  PAST_SURROGATES = 0xE000,
  ASTRAL = 0x10000
};

static int compare_ranges(const void *left, const void *right) {
  return ((const char_range *)left)->first - ((const char_range *)right)->first;
}

static void merge_ranges(char_set *set) {
  if (set->count < 2) return;
  qsort(set->items, set->count, sizeof *set->items, compare_ranges);
  char_range *last = set->items;
  for (size_t i = 1; i < set->count; i++) {
    if (set->items[i].first > last->last + 1) *++last = set->items[i];
    last->last = MAX(last->last, set->items[i].last);
  }
  set->count = last + 1 - set->items;
}

void char_set_invert(char_set *set) {
  merge_ranges(set);
  ARRAY_PUSH(set, (char_range){LAST_CODE_POINT + 1, LAST_CODE_POINT + 1});
  size_t kept = 0;
  for (size_t i = 0, from = 0; i < set->count; i++) {
    char_range taken = set->items[i];
    if ((int32_t)from < taken.first) set->items[kept++] = (char_range){from, taken.first - 1};
    from = taken.last + 1;
  }
  set->count = kept;
}

// All of Unicode, as runs of characters with the same general category. Computed on first use.
static char_set category_runs;

static void find_category_runs(void) {
  for (int32_t first = 0, next = 1; first <= LAST_CODE_POINT; next++) {
    if (next <= LAST_CODE_POINT && utf8proc_category(next) == utf8proc_category(first)) continue;
    ARRAY_PUSH(&category_runs, (char_range){first, next - 1});
    first = next;
  }
}

bool char_set_add_category(char_set *set, span name) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (name.size < 1 || name.size > 2) return false;
  pthread_once(&once, find_category_runs);
  size_t before = set->count;
  for (size_t i = 0; i < category_runs.count; i++) {
    char_range run = category_runs.items[i];
    if (!memcmp(utf8proc_category_string(run.first), name.bytes, name.size)) ARRAY_PUSH(set, run);
  }
  return set->count > before;
}

// ---- Spellings

static expr continuation_byte(expr_pool *pool, int low, int high) {
  return expr_bytes(pool, 0x80 + low, 0x80 + high);
}

static expr utf8(expr_pool *pool, int first, int last) {
  static const struct {
    int first, last, lead, unit;
  } sizes[] = {{0, 0x7F, 0, 1},
               {0x80, 0x7FF, 0xC0, 1 << 6},
               {0x800, HIGH_SURROGATE - 1, 0xE0, 1 << 12},
               {PAST_SURROGATES, ASTRAL - 1, 0xE0, 1 << 12},
               {ASTRAL, LAST_CODE_POINT, 0xF0, 1 << 18}};
  expr result = EXPR_NOTHING;
  for (size_t i = 0; i < COUNT_OF(sizes); i++) {
    int lead = sizes[i].lead * sizes[i].unit;
    expr part =
        expr_digits(pool, lead + MAX(first, sizes[i].first), lead + MIN(last, sizes[i].last),
                    sizes[i].unit, 64, expr_bytes, continuation_byte);
    result = expr_or(pool, part, result);
  }
  return result;
}

static expr hex_digit(expr_pool *pool, int low, int high) {
  int letter = MAX(low, 10) - 10;
  return expr_or(pool, expr_bytes(pool, '0' + low, '0' + MIN(high, 9)),
                 expr_or(pool, expr_bytes(pool, 'A' + letter, 'A' + high - 10),
                         expr_bytes(pool, 'a' + letter, 'a' + high - 10)));
}

static expr hex_escape(expr_pool *pool, int low, int high) {
  expr digits = expr_digits(pool, low, high, 1 << 12, 16, hex_digit, hex_digit);
  return digits ? expr_concat(pool, expr_literal(pool, SPAN("\\u")), digits) : EXPR_NOTHING;
}

static expr high_surrogate(expr_pool *pool, int low, int high) {
  return hex_escape(pool, HIGH_SURROGATE + low, HIGH_SURROGATE + high);
}

static expr low_surrogate(expr_pool *pool, int low, int high) {
  return hex_escape(pool, LOW_SURROGATE + low, LOW_SURROGATE + high);
}

static expr in_json(expr_pool *pool, int first, int last) {
  expr forms[] = {
      utf8(pool, MAX(first, ' '), MIN(last, '"' - 1)),
      utf8(pool, MAX(first, '"' + 1), MIN(last, '\\' - 1)),
      utf8(pool, MAX(first, '\\' + 1), last),
      hex_escape(pool, first, MIN(last, HIGH_SURROGATE - 1)),
      hex_escape(pool, MAX(first, PAST_SURROGATES), MIN(last, ASTRAL - 1)),
      expr_digits(pool, MAX(first - ASTRAL, 0), last - ASTRAL, 1 << 10, 1 << 10, high_surrogate,
                  low_surrogate),
  };
  expr result = EXPR_NOTHING;
  for (size_t i = 0; i < COUNT_OF(forms); i++) result = expr_or(pool, forms[i], result);
  static const char escaped[] = "\"\\/\b\f\n\r\t", letters[] = "\"\\/bfnrt";
  for (size_t i = 0; escaped[i]; i++) {
    if (escaped[i] < first || escaped[i] > last) continue;
    result = expr_or(pool, expr_literal(pool, (span){(char[]){'\\', letters[i]}, 2}), result);
  }
  return result;
}

static expr in_raw_text(expr_pool *pool, int first, int last) {
  return expr_or(pool, utf8(pool, first, 0), utf8(pool, MAX(first, 2), last));
}

expr expr_characters(expr_pool *pool, char_set *set, spelling how) {
  pool_spend(pool, 4 * set->count);
  merge_ranges(set);
  byte_array key = {0};
  ARRAY_APPEND(&key, ((char[]){'c', how}), 2);
  append_span(&key, (span){(const char *)set->items, set->count * sizeof *set->items});
  expr result;
  if (!pool_recall(pool, span_of(&key), &result)) {
    for (size_t i = 0; i < set->count && pool_ok(pool); i++) {
      char_range range = set->items[i];
      expr part = (how == SPELLING_JSON ? in_json : in_raw_text)(pool, range.first, range.last);
      result = expr_or(pool, part, result);
    }
    pool_remember(pool, span_of(&key), result);
  }
  free(key.items);
  return result;
}

static expr expr_range(expr_pool *pool, char_range range, spelling how) {
  return expr_characters(pool, &(char_set){&range, 1, 1}, how);
}

expr expr_any_character(expr_pool *pool, spelling how) {
  return expr_range(pool, (char_range){0, LAST_CODE_POINT}, how);
}

expr expr_spellings(expr_pool *pool, span text, spelling how) {
  expr result = EXPR_EMPTY;
  while (text.size && result) {
    span last = character_before(text, text.size);
    int32_t code_point = code_point_of(last);
    result = expr_concat(pool, expr_range(pool, (char_range){code_point, code_point}, how), result);
    text.size -= last.size;
  }
  return result;
}

void append_spelled(byte_array *out, span text, spelling how) {
  (how == SPELLING_RAW ? append_span : append_json_escaped)(out, text);
}
