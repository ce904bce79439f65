// The filters that work on text, or make it.

#include <math.h>
#include <string.h>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

static value as_string(invocation *call) {
  return string_value(call->work, to_string(call->work, call->subject));
}

static value as_markup(invocation *call) {
  string text = to_string(call->work, call->subject);
  text.is_markup = true;
  return string_value(call->work, text);
}

static value as_integer(invocation *call) {
  value subject = call->subject, fallback = argument(call, 0, "default");
  if (is_whole(subject)) return INTEGER(subject.integer);
  double number = subject.kind == VALUE_REAL ? subject.real : NAN;
  if (subject.kind == VALUE_STRING) {
    string text = string_strip(call->work, *subject.text, NULL, BOTH_ENDS);
    char *digits = memcpy(TAKE(call->work, char, text.size + 1), text.bytes, text.size), *end;
    number = strtod(digits, &end);
    if (!text.size || end != digits + text.size || strpbrk(digits, "xX")) number = NAN;
  }
  if (isnan(number)) return fallback.kind == VALUE_UNDEFINED ? INTEGER(0) : fallback;
  if (fabs(number) > 0x1p53) reject(call->work, "\"int\" of a number this large is not supported");
  return INTEGER(number);
}

static string indent_of(workspace *work, value width) {
  if (width.kind == VALUE_STRING) return *width.text;
  return *operate(work, OPERATION_MULTIPLY, string_value(work, own_string(" ")), width).text;
}

static value indent(invocation *call) {
  workspace *work = call->work;
  value width = argument(call, 0, "width");
  string margin = indent_of(work, is_given(width) ? width : INTEGER(4));
  bool first = is_true(argument(call, 1, "first")), blank = is_true(argument(call, 2, "blank"));
  const collection *lines =
      split_at(work, need_string(work, call->subject), own_string("\n"), -1).items;
  writer out = {0};
  for (size_t i = 0; i < lines->count; i++) {
    string line = *lines->values[i].text;
    if (line.size && line.bytes[line.size - 1] == '\r') line.size--;
    if (i) write_own(work, &out, "\n");
    if (i ? blank || line.size : first) write_string(work, &out, margin);
    write_string(work, &out, line);
  }
  return string_value(work, written(&out));
}

static value to_json(invocation *call) {
  workspace *work = call->work;
  value width = argument(call, 1, "indent"), separators = argument(call, 2, "separators");
  string margin = is_given(width) ? indent_of(work, width) : own_string("");
  json_style style = {
      .comma = own_string(is_given(width) ? "," : ", "),
      .colon = own_string(": "),
      .indent = is_given(width) ? &margin : NULL,
      .ascii_only = is_true(argument(call, 0, "ensure_ascii")),
      .sort_keys = is_true(argument(call, 3, "sort_keys")),
  };
  if (is_given(separators)) {
    style.comma = need_string(work, get_item(work, separators, INTEGER(0)));
    style.colon = need_string(work, get_item(work, separators, INTEGER(1)));
  }
  writer out = {0};
  write_json(work, &out, call->subject, &style);
  return string_value(work, written(&out));
}

const builtin text_filters[] = {
    {"trim", strip_both},
    {"string", as_string},
    {"safe", as_markup},
    {"int", as_integer},
    {"indent", indent},
    {"tojson", to_json},
    {0},
};
