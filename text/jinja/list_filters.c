// The filters that work on lists and dicts, and `default`.
#include <string.h>

#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

static const collection *subject_items(invocation *call) {
  const collection *items = items_of(call->work, call->subject);
  spend(call->work, items->count);
  return items;
}

static value with_default(invocation *call) {
  value fallback = argument(call, 0, "default_value");
  bool replaces_false = is_true(argument(call, 1, "boolean"));
  if (replaces_false ? is_true(call->subject) : call->subject.kind != VALUE_UNDEFINED) {
    return call->subject;
  }
  return call->arguments.count ? fallback : string_value(call->work, own_string(""));
}

static value length(invocation *call) {
  return INTEGER(value_length(call->work, call->subject));
}

static value as_list(invocation *call) {
  return (value){VALUE_LIST, .items = (collection *)subject_items(call)};
}

static value first(invocation *call) {
  return get_item(call->work, as_list(call), INTEGER(0));
}

static value last(invocation *call) {
  return get_item(call->work, as_list(call), INTEGER(-1));
}

static value reverse(invocation *call) {
  const value bounds[] = {NONE_VALUE, NONE_VALUE, INTEGER(-1)};
  if (call->subject.kind == VALUE_STRING) return get_slice(call->work, call->subject, bounds);
  return (value){VALUE_GENERATOR, .items = get_slice(call->work, as_list(call), bounds).items};
}

static value pairs(invocation *call) {
  if (call->subject.kind == VALUE_UNDEFINED) return new_collection(call->work, VALUE_GENERATOR);
  if (call->subject.kind != VALUE_DICT) reject_value(call->work, call->subject, "give pairs");
  return dict_pairs(call->work, call->subject.items, VALUE_GENERATOR);
}

// Follows a path such as "function.name". Without a path, it is the item itself.
static value follow(workspace *work, value item, value path) {
  if (!is_given(path)) return item;
  if (path.kind != VALUE_STRING) return get_item(work, item, path);
  for (size_t at = 0, end; at <= path.text->size; at = end + 1) {
    size_t dot = string_find(work, *path.text, own_string("."), at);
    end = MIN(dot, path.text->size);
    string part = string_slice(*path.text, at, end);
    bool is_index = part.size == 1 && *part.bytes >= '0' && *part.bytes <= '9';
    item = get_item(work, item, is_index ? INTEGER(*part.bytes - '0') : string_value(work, part));
  }
  return item;
}

static collection *follow_all(invocation *call, value path, bool fold_case) {
  const collection *items = subject_items(call);
  collection *found = TAKE(call->work, collection, 1);
  for (size_t i = 0; i < items->count; i++) {
    value key = follow(call->work, items->values[i], path);
    if (fold_case && key.kind == VALUE_STRING) {
      key = string_value(call->work, lower_case(call->work, *key.text));
    }
    list_add(call->work, found, key);
  }
  return found;
}

static value join(invocation *call) {
  return join_values(call->work, follow_all(call, argument(call, 1, "attribute"), false),
                     to_string(call->work, argument(call, 0, "d")));
}

// A call, on `subject`, with the arguments from `first_argument` on.
static invocation pass_on(invocation *call, size_t first_argument, value subject) {
  const collection *all = &call->arguments;
  return (invocation){call->work, subject,
                      .arguments = {all->values + first_argument, all->keys + first_argument,
                                    .count = all->count - first_argument}};
}

static value map_items(invocation *call) {
  value path = argument(call, SIZE_MAX, "attribute");
  value fallback = is_given(path) ? argument(call, SIZE_MAX, "default") : UNDEFINED_VALUE;
  if (!is_given(path)) call->used = UINT32_MAX;
  if (!is_true(call->subject)) return new_collection(call->work, VALUE_GENERATOR);
  collection *items = follow_all(call, path, false);
  for (value *item = items->values; items->count && item < items->values + items->count; item++) {
    if (!is_given(path)) {
      string name = need_string(call->work, argument(call, 0, ""));
      invocation inner = pass_on(call, 1, *item);
      *item = call_filter(name, &inner);
    } else if (item->kind == VALUE_UNDEFINED && is_given(fallback)) {
      *item = fallback;
    }
  }
  return (value){VALUE_GENERATOR, .items = items};
}

static value keep_if(invocation *call, bool by_attribute, bool wanted) {
  value kept = new_collection(call->work, VALUE_GENERATOR);
  call->used = UINT32_MAX;
  if (!is_true(call->subject)) return kept;
  value path = by_attribute ? argument(call, 0, "") : UNDEFINED_VALUE;
  value test = argument(call, by_attribute, "");
  const collection *items = subject_items(call);
  for (size_t i = 0; i < items->count; i++) {
    value tested = follow(call->work, items->values[i], path);
    bool passed = is_true(tested);
    if (is_given(test)) {
      invocation inner = pass_on(call, by_attribute + 1, tested);
      passed = call_test(need_string(call->work, test), &inner);
    }
    if (passed == wanted) list_add(call->work, kept.items, items->values[i]);
  }
  return kept;
}

static value select_items(invocation *call) {
  return keep_if(call, false, true);
}

static value reject_items(invocation *call) {
  return keep_if(call, false, false);
}

static value select_by_attribute(invocation *call) {
  return keep_if(call, true, true);
}

static value reject_by_attribute(invocation *call) {
  return keep_if(call, true, false);
}

// A merge sort, since a failing comparison calls longjmp, which would leak the memory of `qsort`.
const size_t *sorted_order(workspace *work, const value *keys, size_t count) {
  size_t *order = TAKE(work, size_t, count), *merged = TAKE(work, size_t, count);
  for (size_t i = 0; i < count; i++) order[i] = i;
  for (size_t width = 1; width < count; width *= 2) {
    spend(work, count);
    for (size_t start = 0; start < count; start += 2 * width) {
      size_t middle = MIN(start + width, count), end = MIN(middle + width, count);
      for (size_t left = start, right = middle, at = start; at < end; at++) {
        bool takes_left =
            right == end ||
            (left < middle && values_compare(work, keys[order[left]], keys[order[right]]) <= 0);
        merged[at] = order[takes_left ? left++ : right++];
      }
    }
    memcpy(order, merged, count * sizeof *order);
  }
  return order;
}

static value sort_by(invocation *call, value path) {
  bool fold_case = !is_true(argument(call, SIZE_MAX, "case_sensitive"));
  const collection *keys = follow_all(call, path, fold_case), *items = subject_items(call);
  const size_t *order = sorted_order(call->work, keys->values, keys->count);
  value sorted = new_collection(call->work, VALUE_LIST);
  for (size_t i = 0; i < keys->count; i++)
    list_add(call->work, sorted.items, items->values[order[i]]);
  return sorted;
}

static value sort(invocation *call) {
  return sort_by(call, argument(call, SIZE_MAX, "attribute"));
}

static value sort_pairs(invocation *call) {
  if (call->subject.kind != VALUE_DICT) reject_value(call->work, call->subject, "give pairs");
  call->subject = pairs(call);
  return sort_by(call, INTEGER(0));
}

static value least(invocation *call) {
  return get_item(call->work, sort(call), INTEGER(0));
}

static value most(invocation *call) {
  call->subject = reverse(call);  // of equal ones, the first wins
  return get_item(call->work, sort(call), INTEGER(-1));
}

static value unique(invocation *call) {
  const collection *keys = follow_all(call, UNDEFINED_VALUE, true), *items = subject_items(call);
  value kept = new_collection(call->work, VALUE_GENERATOR);
  for (size_t i = 0; i < keys->count; i++) {
    if (!dict_find(call->work, kept.items, keys->values[i])) {
      dict_set(call->work, kept.items, keys->values[i], items->values[i]);
    }
  }
  kept.items->keys = NULL;
  return kept;
}

const builtin list_filters[] = {
    {"default", with_default},
    {"d", with_default},
    {"length", length},
    {"count", length},
    {"list", as_list},
    {"first", first},
    {"last", last},
    {"reverse", reverse},
    {"items", pairs},
    {"join", join},
    {"map", map_items},
    {"select", select_items},
    {"reject", reject_items},
    {"selectattr", select_by_attribute},
    {"rejectattr", reject_by_attribute},
    {"sort", sort},
    {"dictsort", sort_pairs},
    {"min", least},
    {"max", most},
    {"unique", unique},
    {0},
};
