#include "text/chat/builtin_templates.h"

#include "text/chat/marked_text.h"

extern const char deepseek_v32_jinja[], deepseek_tools_jinja[], kimi_tools_jinja[];

span builtin_template(const tokenizer *vocabulary) {
  return span_of_text(tokenizer_has_control(vocabulary, SPAN("｜DSML｜")) ? deepseek_v32_jinja
                                                                          : "");
}

bool shows_tools_as_typescript(span template) {
  return span_find(template, "tools_ts_str");
}

// A tool call in this format with placeholders, which the system prompt shows to the model.
static json_t *example_call(const tool_call_format *format) {
  const char *phrases[] = {
      format->open,          format->before_name,     "tool_call_name",          format->after_name,
      "tool_call_arguments", format->after_arguments, "{additional_tool_calls}", format->close};
  byte_array text = {0};
  for (size_t i = 0; i < COUNT_OF(phrases); i++) append_unmarked(&text, phrases[i]);
  json_t *example = json_stringn(text.items, text.count);
  free(text.items);
  return example;
}

const char *tool_prelude(span template, const tool_call_format *format, json_t *constants) {
  if (shows_tools_as_typescript(template)) return kimi_tools_jinja;
  // R1's distilled models have its template, but neither its tokens nor its training for tools.
  bool is_deepseek = format && strcmp(format->open, MARK "<｜tool▁calls▁begin｜>") == 0;
  if (!is_deepseek || span_find(template, "tools")) return NULL;
  json_object_set_new(constants, "example_call", example_call(format));
  return deepseek_tools_jinja;
}

// ---- The order of keys

typedef ARRAY(char *) key_list;

static void for_each_object(json_t *value, void (*reorder)(json_t *object)) {
  size_t index;
  const char *key;
  json_t *member;
  json_array_foreach(value, index, member) for_each_object(member, reorder);
  json_object_foreach(value, key, member) for_each_object(member, reorder);
  if (json_is_object(value)) reorder(value);
}

// The caller frees the list and each key.
static key_list list_keys(json_t *object) {
  key_list keys = {0};
  const char *key;
  json_t *member;
  json_object_foreach(object, key, member) ARRAY_PUSH(&keys, duplicate(key, strlen(key)));
  return keys;
}

static void move_to_end(json_t *object, const char *key) {
  json_t *member = json_incref(json_object_get(object, key));
  json_object_del(object, key);
  json_object_set_new_nocheck(object, key, member);
}

static int compare_keys(const void *left, const void *right) {
  return strcmp(*(char *const *)left, *(char *const *)right);
}

static void sort_object(json_t *object) {
  key_list keys = list_keys(object);
  if (keys.count) qsort((void *)keys.items, keys.count, sizeof *keys.items, compare_keys);
  for (size_t i = 0; i < keys.count; i++) {
    move_to_end(object, keys.items[i]);
    free(keys.items[i]);
  }
  free((void *)keys.items);
}

static void move_optional_properties(json_t *schema) {
  json_t *properties = json_object_get(schema, "properties"), *required = json_object(), *name;
  size_t index;
  json_array_foreach(json_object_get(schema, "required"), index, name) {
    json_object_set(required, json_string_value(name), json_true());
  }
  key_list keys = list_keys(properties);
  for (size_t i = 0; i < keys.count; i++) {
    if (!json_object_get(required, keys.items[i])) move_to_end(properties, keys.items[i]);
    free(keys.items[i]);
  }
  free((void *)keys.items);
  json_decref(required);
}

void sort_keys(json_t *tools) {
  for_each_object(tools, sort_object);
}

void put_required_first(json_t *tools) {
  for_each_object(tools, move_optional_properties);
}
