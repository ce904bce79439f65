#include "text/jinja/value.h"

#include <string.h>

#include "base/numbers.h"

value string_value(workspace *work, string text) {
  string *kept = TAKE(work, string, 1);
  *kept = text;
  return (value){VALUE_STRING, .text = kept};
}

value new_collection(workspace *work, value_kind kind) {
  return (value){kind, .items = TAKE(work, collection, 1)};
}

static value *enlarge(workspace *work, const value *values, size_t count, size_t capacity) {
  value *larger = TAKE(work, value, capacity);
  if (values) memcpy(larger, values, count * sizeof(value));
  return larger;
}

void list_add(workspace *work, collection *list, value item) {
  spend(work, 1);
  if (!list->values || list->count >= list->capacity) {
    list->capacity = MAX(4, 2 * list->count);
    list->values = enlarge(work, list->values, list->count, list->capacity);
  }
  list->values[list->count++] = item;
}

static void dict_add(workspace *work, collection *dict, value key, value item) {
  size_t capacity = dict->capacity;
  list_add(work, dict, item);
  if (dict->capacity != capacity) {
    dict->keys = enlarge(work, dict->keys, dict->count - 1, dict->capacity);
  }
  dict->keys[dict->count - 1] = key;
}

value *dict_find(workspace *work, const collection *dict, value key) {
  spend(work, dict->count / 4);
  for (size_t i = 0; i < dict->count; i++) {
    if (values_equal(work, dict->keys[i], key)) return &dict->values[i];
  }
  return NULL;
}

void dict_set(workspace *work, collection *dict, value key, value item) {
  value *place = dict_find(work, dict, key);
  if (place) {
    *place = item;
  } else {
    dict_add(work, dict, key, item);
  }
}

value dict_pairs(workspace *work, const collection *dict, value_kind kind) {
  value pairs = new_collection(work, kind);
  for (size_t i = 0; i < dict->count; i++) {
    value pair = new_collection(work, VALUE_TUPLE);
    list_add(work, pair.items, dict->keys[i]);
    list_add(work, pair.items, dict->values[i]);
    list_add(work, pairs.items, pair);
  }
  return pairs;
}

static value collection_from_json(workspace *work, json_t *json, bool foreign) {
  value made = new_collection(work, json_is_array(json) ? VALUE_LIST : VALUE_DICT);
  descend(work);
  for (size_t i = 0; i < json_array_size(json); i++) {
    list_add(work, made.items, value_from_json(work, json_array_get(json, i), foreign));
  }
  string key = {.all_foreign = foreign};
  json_t *item;
  json_object_keylen_foreach(json, key.bytes, key.size, item) {
    dict_add(work, made.items, string_value(work, key), value_from_json(work, item, foreign));
  }
  ascend(work);
  return made;
}

value value_from_json(workspace *work, json_t *json, bool foreign) {
  if (json_is_array(json) || json_is_object(json)) return collection_from_json(work, json, foreign);
  if (json_is_integer(json)) return INTEGER(json_integer_value(json));
  if (json_is_real(json)) return REAL(json_real_value(json));
  if (json_is_boolean(json)) return BOOLEAN(json_is_true(json));
  if (!json_is_string(json)) return NONE_VALUE;
  return string_value(work, (string){json_string_value(json), .size = json_string_length(json),
                                     .all_foreign = foreign});
}

void reject_value(workspace *work, value self, const char *action) {
  static const char *const names[] = {
      "an undefined value", "none",   "a boolean", "an integer",  "a float",
      "a string",           "a list", "a tuple",   "a generator", "a dict",
      "a namespace",        "a loop", "a macro",   "a function",
  };
  if (self.kind == VALUE_UNDEFINED && self.text) {
    reject(work, "\"%.*s\" is undefined or not supported", STRING_FORMAT(*self.text));
  }
  reject(work, "%s cannot %s", names[self.kind], action);
}

string need_string(workspace *work, value self) {
  if (self.kind != VALUE_STRING) reject_value(work, self, "stand for a string");
  return *self.text;
}

int64_t need_integer(workspace *work, value self) {
  if (!is_whole(self)) reject_value(work, self, "stand for an integer");
  return self.integer;
}

bool is_true(value self) {
  if (is_number(self)) return real_of(self) != 0;
  if (self.kind == VALUE_STRING) return self.text->size > 0;
  if (is_list(self) || self.kind == VALUE_DICT) return self.items->count > 0;
  return is_given(self);
}

static bool collections_equal(workspace *work, const collection *left, const collection *right) {
  bool equal = left->count == right->count;
  descend(work);
  for (size_t i = 0; equal && i < left->count; i++) {
    spend(work, 1);
    const value *other = left->keys ? dict_find(work, right, left->keys[i]) : &right->values[i];
    equal = other && values_equal(work, left->values[i], *other);
  }
  ascend(work);
  return equal;
}

bool values_equal(workspace *work, value left, value right) {
  if (is_number(left) && is_number(right)) return values_compare(work, left, right) == 0;
  if (left.kind != right.kind) return false;
  if (left.kind == VALUE_STRING) {
    return left.text->size == right.text->size && values_compare(work, left, right) == 0;
  }
  if (is_list(left) || left.kind == VALUE_DICT) {
    return collections_equal(work, left.items, right.items);
  }
  return !is_given(left) || left.items == right.items;
}

int values_compare(workspace *work, value left, value right) {
  if (is_whole(left) && is_whole(right)) {
    return (left.integer > right.integer) - (left.integer < right.integer);
  }
  if (is_number(left) && is_number(right)) {
    return (real_of(left) > real_of(right)) - (real_of(left) < real_of(right));
  }
  if (left.kind != VALUE_STRING)
    reject_value(work, is_number(left) ? right : left, "be ordered here");
  return string_compare(work, *left.text, need_string(work, right));
}

size_t value_length(workspace *work, value self) {
  if (self.kind == VALUE_UNDEFINED) return 0;
  if (self.kind == VALUE_STRING) return string_length(work, *self.text);
  if (!is_list(self) && self.kind != VALUE_DICT) reject_value(work, self, "be measured");
  return self.items->count;
}

const collection *items_of(workspace *work, value self) {
  if (is_list(self) || self.kind == VALUE_GENERATOR) return self.items;
  collection *made = TAKE(work, collection, 1);
  if (self.kind == VALUE_DICT) {
    *made = (collection){.values = self.items->keys, .count = self.items->count};
  } else if (self.kind == VALUE_STRING) {
    for (size_t at = 0; at < self.text->size; at += string_character(*self.text, at).size) {
      list_add(work, made, string_value(work, string_character(*self.text, at)));
    }
  } else if (self.kind != VALUE_UNDEFINED && !(work->forgives && self.kind == VALUE_BOOLEAN)) {
    reject_value(work, self, "be looped over");
  }
  return made;
}
