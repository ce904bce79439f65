#include "text/chat/tool_signature.h"

#include "text/chat/chat_style.h"
#include "text/json_pointer.h"
#include "text/tokenizer/json_fields.h"

// Past these, as in a cycle of references, a schema is taken to allow any type.
enum { DEPTH_LIMIT = 16, STEP_LIMIT = 1 << 14 };

typedef struct {
  json_t *root, *signature;
  int steps;
} schema_walk;

const python_word python_words[] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};

static const char *const COMBINERS[] = {"anyOf", "oneOf", "allOf"};

static value_types named_or_any(const json_t *name) {
  value_types types = type_named(span_of_json(name).bytes);
  return types ? types : ANY_TYPE;
}

static value_types type_of(const json_t *value) {
  static const value_types types[] = {
      [JSON_OBJECT] = TYPE_OBJECT, [JSON_ARRAY] = TYPE_ARRAY,
      [JSON_STRING] = TYPE_STRING, [JSON_INTEGER] = TYPE_INTEGER,
      [JSON_TRUE] = TYPE_BOOLEAN,  [JSON_FALSE] = TYPE_BOOLEAN,
      [JSON_NULL] = TYPE_NULL,     [JSON_REAL] = TYPE_INTEGER | TYPE_FRACTION,
  };
  return types[json_typeof(value)];
}

// The union of the types of a list's items. An empty or missing list allows any type.
static value_types types_in(const json_t *list, value_types (*types_of_item)(const json_t *)) {
  value_types types = 0;
  for (size_t i = 0; i < json_array_size(list); i++)
    types |= types_of_item(json_array_get(list, i));
  return types ? types : ANY_TYPE;
}

// What the schema's "$ref" points to in its own document, or NULL.
static json_t *referent(const schema_walk *walk, const json_t *schema) {
  const char *path = text_field(schema, "$ref").bytes;
  if (*path++ != '#') return NULL;
  json_t *found = walk->root;
  while (found && *path == '/') found = json_pointer_step(found, &path);
  return found;
}

static bool may_enter(schema_walk *walk, const json_t *schema, int depth) {
  return json_is_object(schema) && depth < DEPTH_LIMIT && walk->steps++ < STEP_LIMIT;
}

static value_types allowed_types(schema_walk *walk, const json_t *schema, int depth) {
  if (!may_enter(walk, schema, depth)) return ANY_TYPE;
  const json_t *type = json_object_get(schema, "type"), *only = json_object_get(schema, "const");
  value_types types = json_is_array(type) ? types_in(type, named_or_any) : named_or_any(type);
  types &= only ? type_of(only) : types_in(json_object_get(schema, "enum"), type_of);
  types &= allowed_types(walk, referent(walk, schema), depth + 1);
  for (size_t i = 0; i < COUNT_OF(COMBINERS); i++) {
    const json_t *parts = json_object_get(schema, COMBINERS[i]);
    value_types some = 0, all = ANY_TYPE;
    for (size_t part = 0; part < json_array_size(parts) && walk->steps < STEP_LIMIT; part++) {
      value_types each = allowed_types(walk, json_array_get(parts, part), depth + 1);
      some |= each;
      all &= each;
    }
    types &= some && strcmp(COMBINERS[i], "allOf") != 0 ? some : all;
  }
  return types | (flag_field(schema, "nullable", false) ? TYPE_NULL : 0);
}

static void add_parameter(schema_walk *walk, const char *key, const json_t *schema) {
  json_int_t known = json_integer_value(json_object_get(walk->signature, key));
  json_object_set_new(walk->signature, key, json_integer(known | allowed_types(walk, schema, 0)));
}

static void add_parameters(schema_walk *walk, const json_t *schema, int depth) {
  if (!may_enter(walk, schema, depth)) return;
  const char *key;
  json_t *property;
  json_object_foreach(json_object_get(schema, "properties"), key, property) {
    if (walk->steps++ < STEP_LIMIT) add_parameter(walk, key, property);
  }
  const json_t *others = json_object_get(schema, "additionalProperties");
  if (json_is_object(others)) add_parameter(walk, "", others);
  add_parameters(walk, referent(walk, schema), depth + 1);
  for (size_t i = 0; i < COUNT_OF(COMBINERS); i++) {
    const json_t *parts = json_object_get(schema, COMBINERS[i]);
    for (size_t part = 0; part < json_array_size(parts) && walk->steps < STEP_LIMIT; part++) {
      add_parameters(walk, json_array_get(parts, part), depth + 1);
    }
  }
}

char *function_signature(const chat_style *style, json_t *parameters) {
  if (!style->calls || style->calls->syntax != ARGUMENTS_TAGGED) return duplicate("", 0);
  schema_walk walk = {parameters, json_object(), 0};
  add_parameters(&walk, parameters, 0);
  char *text = json_dumps(walk.signature, JSON_COMPACT);
  json_decref(walk.signature);
  return text;
}

value_types parameter_types(const json_t *signature, span key) {
  const json_t *found = json_object_getn(signature, key.bytes, key.size);
  value_types types = json_integer_value(found ? found : json_object_get(signature, "")) & ANY_TYPE;
  return types ? types : ANY_TYPE;
}
