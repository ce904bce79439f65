// What may follow `is`: Jinja's tests.

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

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
