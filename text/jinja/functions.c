// The functions that every template may call.

#include <time.h>

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

enum { RANGE_LIMIT = 100000 };  // as in Jinja's sandbox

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

const builtin global_functions[] = {
    {"range", make_range},          {"dict", make_dict},
    {"namespace", make_namespace},  {"raise_exception", raise_exception},
    {"strftime_now", strftime_now}, {0},
};
