// A dict's methods.

#include "text/jinja/builtins.h"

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

const builtin dict_methods[] = {
    {"get", dict_get}, {"items", dict_items}, {"keys", dict_keys}, {"values", dict_values}, {0},
};
