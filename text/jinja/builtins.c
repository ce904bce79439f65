// How builtins are found and called, and the tests, the functions and a dict's methods.
#include "text/jinja/builtins.h"

#include <time.h>

#include "text/jinja/operators.h"
#include "text/jinja/print.h"

enum { RANGE_LIMIT = 100000 };  // as in Jinja's sandbox

value argument(invocation *call, size_t position, const char *keyword) {
  for (size_t i = 0; i < call->arguments.count; i++) {
    value key = call->arguments.keys[i];
    if (is_given(key) ? !string_is(*key.text, keyword) : i != position) continue;
    call->used |= UINT32_C(1) << i;
    return call->arguments.values[i];
  }
  return UNDEFINED_VALUE;
}

void check_all_used(const invocation *call, string name) {
  for (size_t i = 0; i < call->arguments.count; i++) {
    if (call->used >> i & 1) continue;
    value key = call->arguments.keys[i];
    string which = to_string(call->work, is_given(key) ? key : INTEGER(i + 1));
    reject(call->work, "argument %.*s of \"%.*s\" is not supported", STRING_FORMAT(which),
           STRING_FORMAT(name));
  }
}

static const builtin *find_builtin(const builtin *table, string name) {
  while (table->name && !string_is(name, table->name)) table++;
  return table->name ? table : NULL;
}

value call_builtin(const builtin *function, invocation *call) {
  descend(call->work);
  value result = function->run(call);
  check_all_used(call, own_string(function->name));
  ascend(call->work);
  return result;
}

value call_filter(string name, invocation *call) {
  const builtin *found = find_builtin(text_filters, name);
  if (!found) found = find_builtin(list_filters, name);
  if (found) return call_builtin(found, call);
  // The rest are a string's methods, on the subject as text.
  static const char *const shared[] = {"upper", "lower", "capitalize", "replace"};
  for (size_t i = 0; i < COUNT_OF(shared); i++) {
    if (!string_is(name, shared[i])) continue;
    call->subject = string_value(call->work, to_string(call->work, call->subject));
    return call_builtin(find_builtin(string_methods, name), call);
  }
  reject(call->work, "the filter \"%.*s\" is not supported", STRING_FORMAT(name));
}

#define KIND(name) (1U << VALUE_##name)
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

static const struct {
  const char *name;
  unsigned kinds;
} kind_tests[] = {
    {"defined", ~KIND(UNDEFINED)},
    {"undefined", KIND(UNDEFINED)},
    {"none", KIND(NONE)},
    {"string", KIND(STRING)},
    {"mapping", KIND(DICT)},
    {"sequence", SEQUENCES},
    {"iterable", SEQUENCES | KIND(GENERATOR) | KIND(LOOP)},
    {"boolean", KIND(BOOLEAN)},
    {"integer", KIND(INTEGER)},
    {"float", KIND(REAL)},
    {"number", KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL)},
};

static const struct {
  const char *name;
  operation operation;
} operation_tests[] = {
    {"equalto", OPERATION_EQUAL}, {"eq", OPERATION_EQUAL},   {"==", OPERATION_EQUAL},
    {"ne", OPERATION_UNEQUAL},    {"!=", OPERATION_UNEQUAL}, {"in", OPERATION_IN},
    {"lt", OPERATION_LESS},       {"gt", OPERATION_MORE},
};

static bool run_test(string name, invocation *call) {
  value subject = call->subject;
  for (size_t i = 0; i < COUNT_OF(kind_tests); i++) {
    if (string_is(name, kind_tests[i].name)) return kind_tests[i].kinds >> subject.kind & 1;
  }
  for (size_t i = 0; i < COUNT_OF(operation_tests); i++) {
    if (!string_is(name, operation_tests[i].name)) continue;
    return is_true(
        operate(call->work, operation_tests[i].operation, subject, argument(call, 0, "")));
  }
  if (string_is(name, "true") || string_is(name, "false")) {
    return subject.kind == VALUE_BOOLEAN && subject.integer == string_is(name, "true");
  }
  if (string_is(name, "odd") || string_is(name, "even")) {
    return (need_integer(call->work, subject) & 1) == string_is(name, "odd");
  }
  reject(call->work, "the test \"%.*s\" is not supported", STRING_FORMAT(name));
}

bool call_test(string name, invocation *call) {
  bool passed = run_test(name, call);
  check_all_used(call, name);
  return passed;
}

static value dict_get(invocation *call) {
  value fallback = call->arguments.count > 1 ? argument(call, 1, "") : NONE_VALUE;
  const value *found = dict_find(call->work, call->subject.items, argument(call, 0, ""));
  return found ? *found : fallback;
}

static value dict_items(invocation *call) {
  return dict_pairs(call->work, call->subject.items, VALUE_LIST);
}

static value dict_keys(invocation *call) {
  return (value){VALUE_LIST, .items = (collection *)items_of(call->work, call->subject)};
}

static value dict_values(invocation *call) {
  value list = new_collection(call->work, VALUE_LIST);
  *list.items = (collection){call->subject.items->values, .count = call->subject.items->count};
  return list;
}

static const builtin dict_methods[] = {
    {"get", dict_get}, {"items", dict_items}, {"keys", dict_keys}, {"values", dict_values}, {0},
};

static value bind(workspace *work, const builtin *function, value subject) {
  if (!function) return UNDEFINED_VALUE;
  bound_builtin *bound = TAKE(work, bound_builtin, 1);
  *bound = (bound_builtin){function, subject};
  return (value){VALUE_BUILTIN, .builtin = bound};
}

value find_method(workspace *work, value subject, string name) {
  if (subject.kind == VALUE_DICT) return bind(work, find_builtin(dict_methods, name), subject);
  if (subject.kind == VALUE_STRING) return bind(work, find_builtin(string_methods, name), subject);
  return UNDEFINED_VALUE;
}

static value make_range(invocation *call) {
  workspace *work = call->work;
  size_t count = call->arguments.count;
  __int128 at = count > 1 ? need_integer(work, argument(call, 0, "")) : 0;
  int64_t end = need_integer(work, argument(call, count > 1, ""));
  int64_t step = count > 2 ? need_integer(work, argument(call, 2, "")) : 1;
  value list = new_collection(work, VALUE_LIST);
  for (; step >= 0 ? at < end : at > end; at += step) {
    if (list.items->count == RANGE_LIMIT) reject(work, "a range is longer than %d", RANGE_LIMIT);
    list_add(work, list.items, INTEGER(at));
  }
  return list;
}

static value make_dict(invocation *call) {
  value made = new_collection(call->work, VALUE_DICT);
  for (size_t i = 0; i < call->arguments.count; i++) {
    if (!is_given(call->arguments.keys[i])) continue;
    dict_set(call->work, made.items, call->arguments.keys[i], call->arguments.values[i]);
    call->used |= UINT32_C(1) << i;
  }
  return made;
}

static value make_namespace(invocation *call) {
  return (value){VALUE_NAMESPACE, .items = make_dict(call).items};
}

static value raise_exception(invocation *call) {
  string words = to_string(call->work, argument(call, 0, "message"));
  reject(call->work, "%.*s", STRING_FORMAT(words));
}

static value strftime_now(invocation *call) {
  enum { ROOM_BYTES = 256 };
  string format = need_string(call->work, argument(call, 0, "format"));
  char *pattern = TAKE(call->work, char, format.size + 1),
       *text = TAKE(call->work, char, ROOM_BYTES);
  memcpy(pattern, format.bytes, format.size);
  time_t now = time(NULL);
  struct tm local;
  size_t (*const format_time)(char *, size_t, const char *, const struct tm *) = strftime;
  string result = {text, .size = format_time(text, ROOM_BYTES, pattern, localtime_r(&now, &local))};
  if (format.size && !result.size) reject(call->work, "a time's format is too long");
  result.all_foreign = true;
  return string_value(call->work, result);
}

static const builtin functions[] = {
    {"range", make_range},          {"dict", make_dict},
    {"namespace", make_namespace},  {"raise_exception", raise_exception},
    {"strftime_now", strftime_now}, {0},
};

value find_function(workspace *work, string name) {
  return bind(work, find_builtin(functions, name), UNDEFINED_VALUE);
}
