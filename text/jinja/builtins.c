// How builtins are found and called.
#include "text/jinja/builtins.h"

#include "text/jinja/print.h"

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
  // These filters are string methods, applied to the subject as text.
  static const char *const shared[] = {"upper", "lower", "capitalize", "replace"};
  for (size_t i = 0; i < COUNT_OF(shared); i++) {
    if (!string_is(name, shared[i])) continue;
    call->subject = string_value(call->work, to_string(call->work, call->subject));
    return call_builtin(find_builtin(string_methods, name), call);
  }
  reject(call->work, "the filter \"%.*s\" is not supported", STRING_FORMAT(name));
}

static value bind(workspace *work, const builtin *function, value subject) {
  if (!function) return UNDEFINED_VALUE;
  bound_builtin *bound = TAKE(work, bound_builtin, 1);
  *bound = (bound_builtin){function, subject};
  return (value){VALUE_BUILTIN, .builtin = bound};
}

value find_method(workspace *work, value subject, string name) {
  if (subject.kind == VALUE_DICT) return bind(work, find_builtin(dict_methods, name), subject);
  if (subject.kind == VALUE_STRING) return bind(work, find_builtin(string_methods, name), subject);
  if (subject.kind == VALUE_LIST && work->forgives)
    return bind(work, find_builtin(list_methods, name), subject);
  return UNDEFINED_VALUE;
}

value find_function(workspace *work, string name) {
  return bind(work, find_builtin(global_functions, name), UNDEFINED_VALUE);
}
