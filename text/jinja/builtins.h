// The filters, tests, methods and functions that templates may call.
#pragma once

#include "text/jinja/value.h"

enum { ARGUMENT_LIMIT = 32 };

typedef struct {
  workspace *work;
  value subject;         // what is filtered or tested, or whose method it is
  collection arguments;  // its keys are undefined where there is no keyword
  uint32_t used;         // a bit for each argument that has been read
} invocation;

// The argument at `position` or with this keyword, or else an undefined value.
value argument(invocation *call, size_t position, const char *keyword);

// Fails if the call has an argument that was never read.
void check_all_used(const invocation *call, string name);

// A table of these ends with a zeroed one.
typedef struct {
  const char *name;
  value (*run)(invocation *call);
} builtin;

extern const builtin string_methods[], dict_methods[], list_methods[], text_filters[],
    list_filters[], global_functions[];

typedef struct bound_builtin {
  const builtin *function;
  value subject;
} bound_builtin;

value call_builtin(const builtin *function, invocation *call);
value call_filter(string name, invocation *call);
bool call_test(string name, invocation *call);

// Each returns an undefined value if there is none of that name.
value find_method(workspace *work, value subject, string name);
value find_function(workspace *work, string name);

// Helpers that several builtins share.
value strip_both(invocation *call);
value split_at(workspace *work, string text, string separator, int64_t most);  // < 0: no limit
value join_values(workspace *work, const collection *items, string separator);
string lower_case(workspace *work, string text);

// The indices that put `keys` in order. The sort is stable.
const size_t *sorted_order(workspace *work, const value *keys, size_t count);
