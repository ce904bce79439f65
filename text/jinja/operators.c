#include "text/jinja/operators.h"

#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

static bool contains(workspace *work, value whole, value part) {
  if (whole.kind == VALUE_STRING) {
    return string_find(work, *whole.text, need_string(work, part), 0) != SIZE_MAX;
  }
  const collection *items = items_of(work, whole);
  spend(work, items->count);
  for (size_t i = 0; i < items->count; i++) {
    if (values_equal(work, items->values[i], part)) return true;
  }
  return false;
}

static string as_html(workspace *work, string text) {
  static const char signs[] = "&<>'\"";
  static const char *const names[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  if (text.is_markup) return text;
  writer out = {0};
  spend(work, text.size);
  for (size_t at = 0; at < text.size; at++) {
    const char *sign = memchr(signs, text.bytes[at], COUNT_OF(names));
    if (sign) {
      write_like(work, &out, names[sign - signs], string_slice(text, at, at + 1));
    } else {
      write_string(work, &out, string_slice(text, at, at + 1));
    }
  }
  return written(&out);
}

// What is added to the result of `safe` is escaped, even with autoescaping off.
static value add_strings(workspace *work, string left, string right) {
  if (!left.is_markup && !right.is_markup)
    return string_value(work, string_join(work, left, right));
  string sum = string_join(work, as_html(work, left), as_html(work, right));
  sum.is_markup = true;
  return string_value(work, sum);
}

static string string_operand(workspace *work, value self) {
  bool is_data = self.kind == VALUE_DICT || is_list(self) || is_number(self);
  if (!work->forgives || !(is_data || self.kind == VALUE_NONE || self.is_member)) {
    return need_string(work, self);
  }
  writer out = {0};
  json_style style = {.comma = own_string(", "), .colon = own_string(": ")};
  if (is_data) write_json(work, &out, self, &style);
  return written(&out);
}

static value add_lists(workspace *work, value left, value right) {
  if (right.kind != left.kind) reject_value(work, right, "be added to a list");
  value sum = new_collection(work, left.kind);
  for (size_t i = 0; i < left.items->count; i++) list_add(work, sum.items, left.items->values[i]);
  for (size_t i = 0; i < right.items->count; i++) list_add(work, sum.items, right.items->values[i]);
  return sum;
}

static value repeat(workspace *work, string text, int64_t count) {
  writer out = {0};
  for (; count > 0; count--) {
    spend(work, 1);
    write_string(work, &out, text);
  }
  return string_value(work, written(&out));
}

// Python rounds a quotient down, so a remainder has the divisor's sign.
static value whole_arithmetic(workspace *work, operation kind, int64_t left, int64_t right) {
  __int128 a = left, b = right, result;
  if (kind == OPERATION_ADD || kind == OPERATION_SUBTRACT) {
    result = kind == OPERATION_ADD ? a + b : a - b;
  } else if (kind == OPERATION_MULTIPLY) {
    result = a * b;
  } else {
    __int128 remainder = (a % b + b) % b;
    result = kind == OPERATION_REMAINDER ? remainder : (a - remainder) / b;
  }
  if (result != (int64_t)result) reject(work, "an integer beyond 64 bits is not supported");
  return INTEGER(result);
}

static value arithmetic(workspace *work, operation kind, value left, value right) {
  if (!is_number(left) || !is_number(right)) {
    reject_value(work, is_number(left) ? right : left, "take part in arithmetic");
  }
  double a = real_of(left), b = real_of(right);
  if (kind >= OPERATION_DIVIDE && b == 0) reject(work, "division by zero");
  if (kind == OPERATION_DIVIDE) return REAL(a / b);
  if (is_whole(left) && is_whole(right)) {
    return whole_arithmetic(work, kind, left.integer, right.integer);
  }
  if (kind > OPERATION_DIVIDE) reject(work, "// and %% of floats are not supported");
  return REAL(kind == OPERATION_ADD ? a + b : kind == OPERATION_SUBTRACT ? a - b : a * b);
}

value operate(workspace *work, operation kind, value left, value right) {
  switch (kind) {
    case OPERATION_EQUAL:
    case OPERATION_UNEQUAL:
      return BOOLEAN(values_equal(work, left, right) == (kind == OPERATION_EQUAL));
    case OPERATION_LESS:
    case OPERATION_AT_LEAST:
      return BOOLEAN((values_compare(work, left, right) < 0) == (kind == OPERATION_LESS));
    case OPERATION_MORE:
    case OPERATION_AT_MOST:
      return BOOLEAN((values_compare(work, left, right) > 0) == (kind == OPERATION_MORE));
    case OPERATION_IN:
      return BOOLEAN(contains(work, right, left));
    case OPERATION_JOIN:
      return string_value(work, string_join(work, to_string(work, left), to_string(work, right)));
    case OPERATION_ADD:
      if (left.kind == VALUE_STRING || right.kind == VALUE_STRING) {
        string start = string_operand(work, left);
        return add_strings(work, start, string_operand(work, right));
      }
      return is_list(left) ? add_lists(work, left, right) : arithmetic(work, kind, left, right);
    case OPERATION_MULTIPLY:
      if (left.kind == VALUE_STRING) return repeat(work, *left.text, need_integer(work, right));
      break;
    case OPERATION_REMAINDER:
      if (left.kind == VALUE_STRING) reject(work, "formatting with %% is not supported");
      break;
    case OPERATION_SUBTRACT:
    case OPERATION_DIVIDE:
    case OPERATION_FLOOR_DIVIDE:
      break;
  }
  return arithmetic(work, kind, left, right);
}

static value loop_attribute(workspace *work, const loop_state *loop, string name) {
  size_t index = loop->index, count = loop->items->count;
  if (string_is(name, "index0")) return INTEGER(index);
  if (string_is(name, "index")) return INTEGER(index + 1);
  if (string_is(name, "first")) return BOOLEAN(index == 0);
  if (string_is(name, "last")) return BOOLEAN(index + 1 == count);
  if (string_is(name, "length")) return INTEGER(count);
  if (string_is(name, "revindex")) return INTEGER(count - index);
  if (string_is(name, "revindex0")) return INTEGER(count - index - 1);
  bool is_next = string_is(name, "nextitem");
  if (!is_next && !string_is(name, "previtem")) {
    reject(work, "loop.%.*s is not supported", STRING_FORMAT(name));
  }
  size_t other = is_next ? index + 1 : index - 1;
  return other < count ? loop->items->values[other] : UNDEFINED_VALUE;
}

static value find_item(workspace *work, value subject, value key) {
  if (subject.is_member && work->forgives) return subject;
  if (subject.kind == VALUE_UNDEFINED) reject_value(work, subject, "be looked into");
  value missing = {VALUE_UNDEFINED, .is_member = true,
                   .text = key.kind == VALUE_STRING ? key.text : NULL};
  if (subject.kind == VALUE_DICT || subject.kind == VALUE_NAMESPACE) {
    const value *found = dict_find(work, subject.items, key);
    return found ? *found : missing;
  }
  if (subject.kind == VALUE_LOOP) return loop_attribute(work, subject.loop, need_string(work, key));
  if (!is_whole(key) || (!is_list(subject) && subject.kind != VALUE_STRING)) return missing;
  if (subject.kind == VALUE_STRING && key.integer == 0 && subject.text->size) {
    return string_value(work, string_character(*subject.text, 0));
  }
  const collection *items = items_of(work, subject);
  size_t index = key.integer + (key.integer < 0 ? items->count : 0);
  return index < items->count ? items->values[index] : missing;
}

value get_attribute(workspace *work, value subject, value name) {
  value method = find_method(work, subject, *name.text);
  return is_given(method) ? method : find_item(work, subject, name);
}

value get_item(workspace *work, value subject, value key) {
  value found = find_item(work, subject, key);
  if (found.kind != VALUE_UNDEFINED || key.kind != VALUE_STRING) return found;
  value method = find_method(work, subject, *key.text);
  return is_given(method) ? method : found;
}

static int64_t slice_bound(workspace *work, value bound, int64_t count, int64_t step, bool is_end) {
  int64_t least = step > 0 ? 0 : -1, most = least + count;
  if (bound.kind == VALUE_NONE) return is_end == (step > 0) ? most : least;
  int64_t at = need_integer(work, bound);
  return MAX(least, MIN(most, at < 0 ? at + count : at));
}

static size_t skip_characters(string text, size_t at, int64_t count) {
  for (; count > 0; count--) at += character_at(span_of_string(text), at).size;
  return at;
}

value get_slice(workspace *work, value subject, const value bounds[3]) {
  bool is_text = subject.kind == VALUE_STRING;
  if (!is_text && !is_list(subject)) reject_value(work, subject, "be sliced");
  int64_t count = (int64_t)value_length(work, subject);
  int64_t step = bounds[2].kind == VALUE_NONE ? 1 : need_integer(work, bounds[2]);
  if (step == 0) reject(work, "a slice's step is zero");
  step = MAX(-count - 1, MIN(count + 1, step));
  int64_t at = slice_bound(work, bounds[0], count, step, false);
  int64_t end = slice_bound(work, bounds[1], count, step, true);
  if (is_text && step == 1) {
    size_t start = skip_characters(*subject.text, 0, at);
    return string_value(
        work, string_slice(*subject.text, start, skip_characters(*subject.text, start, end - at)));
  }
  const collection *items = items_of(work, subject);
  value part = new_collection(work, is_text ? VALUE_LIST : subject.kind);
  for (; step > 0 ? at < end : at > end; at += step) list_add(work, part.items, items->values[at]);
  return is_text ? join_values(work, part.items, own_string("")) : part;
}
