// The methods that change a list. transformers forbids them, but GGUF files' templates use them.

#include "text/jinja/builtins.h"

static value list_append(invocation *call) {
  list_add(call->work, call->subject.items, argument(call, 0, ""));
  return NONE_VALUE;
}

// The items are not moved, as the list may share its array with a dict.
static value list_pop(invocation *call) {
  collection *list = call->subject.items;
  int64_t index = call->arguments.count ? need_integer(call->work, argument(call, 0, "")) : -1;
  if (index != 0 && index != -1) reject(call->work, "pop is supported only at a list's ends");
  if (!list->count) reject(call->work, "pop from an empty list");
  list->count--;
  if (index == -1) return list->values[list->count];
  list->capacity -= list->capacity > 0;
  return *list->values++;
}

const builtin list_methods[] = {{"append", list_append}, {"pop", list_pop}, {0}};
