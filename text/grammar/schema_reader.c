// Reads the keywords of JSON Schema 2020-12, and the spellings that drafts 4 to 7 had for them.
#include <math.h>

#include "base/numbers.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema.h"
#include "text/grammar/string_formats.h"
#include "text/json_pointer.h"
#include "text/tokenizer/json_fields.h"

enum { HEIGHT_LIMIT = 64 };

typedef struct {
  schema_document *document;
  const json_t *root;
  map by_source;
  bool has_reference, has_inner_id;
  status pattern_fault;
} reader;

// A keyword of one schema. Its function returns NULL, or why it is refused.
typedef struct {
  reader *from;
  schema *into;
  const char *name;
  json_t *value;
} keyword;

static const char MALFORMED[] = "has a value of the wrong form";

static json_t *sibling(keyword given, const char *name) {
  return json_object_get(given.into->source, name);
}

static bool is_named(keyword given, const char *name) {
  return strcmp(given.name, name) == 0;
}

static schema *new_schema(keyword given, value_types types) {
  return schema_add(given.from->document, types);
}

// For a rule that needs a schema of its own.
static schema *new_conjunct(keyword given) {
  schema *added = new_schema(given, ANY_TYPE);
  ARRAY_PUSH(&given.into->all_of, added);
  return added;
}

// The schema for `source`. Its keywords are read later, in `schema_read`'s loop, so that chains of
// references need no recursion.
static schema *schema_at(reader *self, const json_t *source) {
  schema *found = map_get(&self->by_source, &source, sizeof source);
  if (found) return found;
  found = schema_add(self->document, json_is_false(source) ? 0 : ANY_TYPE);
  found->source = source;
  found->only_includes = !json_is_false(source);
  map_put(&self->by_source, &found->source, sizeof source, found);
  return found;
}

static bool is_schema(const json_t *value) {
  return json_is_object(value) || json_is_boolean(value);
}

static const char *read_one(keyword given, schema **out) {
  if (!is_schema(given.value)) return MALFORMED;
  *out = schema_at(given.from, given.value);
  return NULL;
}

static const char *read_list(keyword given, schema_list *out) {
  size_t count = json_array_size(given.value);
  for (size_t i = 0; i < count; i++) {
    if (!is_schema(json_array_get(given.value, i))) return MALFORMED;
  }
  for (size_t i = 0; i < count && pool_ok(given.from->document->pool); i++) {
    ARRAY_PUSH(out, schema_at(given.from, json_array_get(given.value, i)));
  }
  return json_is_array(given.value) ? NULL : MALFORMED;
}

// ---- Any value

// 0 if any name is unknown.
static value_types types_named(const json_t *names) {
  value_types types = type_named(span_of_json(names).bytes);
  for (size_t i = 0; i < json_array_size(names); i++) {
    value_types more = type_named(span_of_json(json_array_get(names, i)).bytes);
    if (!more) return 0;
    types |= more;
  }
  return types;
}

static const char *read_type(keyword given) {
  if (!types_named(given.value)) return "names no type of JSON Schema";
  given.into->types &= types_named(given.value);
  return NULL;
}

static bool add_scalar(schema *self, json_t *value) {
  // Such a number may have been rounded when it was read.
  if (json_is_real(value) && fabs(json_real_value(value)) >= 0x1p63) return false;
  byte_array key = {0};
  if (json_is_number(value)) {
    append_number(&key, number_of(value));
  } else if (json_is_string(value)) {
    ARRAY_PUSH(&key, '"');
    append_span(&key, span_of_json(value));
  } else {
    append_span(&key, json_is_null(value)   ? SPAN("null")
                      : json_is_true(value) ? SPAN("true")
                                            : SPAN("false"));
  }
  self->types = TYPE_SCALAR;
  if (!self->values) self->values = json_object();
  json_object_setn_nocheck(self->values, key.items, key.count, value);
  free(key.items);
  return true;
}

// Makes `self` allow only that value.
static bool make_constant(schema_document *document, schema *self, json_t *value) {
  if (!json_is_array(value) && !json_is_object(value)) return add_scalar(self, value);
  self->types = json_is_array(value) ? TYPE_ARRAY : TYPE_OBJECT;
  self->item_count.min = self->item_count.max = (int32_t)json_array_size(value);
  self->key_count.max = (int32_t)json_object_size(value);
  for (size_t i = 0; i < json_array_size(value) && pool_ok(document->pool); i++) {
    schema *item = schema_add(document, ANY_TYPE);
    ARRAY_PUSH(&self->prefix_items, item);
    if (!make_constant(document, item, json_array_get(value, i))) return false;
  }
  const char *name;
  json_t *member;
  json_object_foreach(value, name, member) {
    schema *property = schema_add(document, ANY_TYPE);
    schema_add_property(self, span_of_text(name), property);
    ARRAY_PUSH(&self->required, span_of_text(name));
    if (!pool_ok(document->pool) || !make_constant(document, property, member)) return false;
  }
  return true;
}

static const char *read_values(keyword given) {
  bool is_enum = is_named(given, "enum");
  if (is_enum && !json_is_array(given.value)) return MALFORMED;
  schema_document *document = given.from->document;
  schema *scalars = new_schema(given, 0), *any = new_schema(given, ANY_TYPE);
  for (size_t i = 0; i < (is_enum ? json_array_size(given.value) : 1); i++) {
    json_t *value = is_enum ? json_array_get(given.value, i) : given.value;
    schema *holder = scalars;
    if (json_is_array(value) || json_is_object(value)) {
      holder = new_schema(given, ANY_TYPE);
      ARRAY_PUSH(&any->branches, holder);
    }
    if (!pool_borrow(document->pool, json_is_real(value) ? 512 : 128)) return NULL;
    if (!make_constant(document, holder, value)) return "holds a number beyond 64 bits";
  }
  if (any->branches.count) ARRAY_PUSH(&any->branches, scalars);
  ARRAY_PUSH(&given.into->all_of, any->branches.count ? any : scalars);
  return NULL;
}

// ---- Numbers and counts

static const char *read_bound(keyword given) {
  bool is_min = strstr(given.name, "inimum"), is_exclusive = *given.name == 'e';
  if (is_exclusive && json_is_boolean(given.value)) return NULL;  // draft 4's flag on the bound
  if (!json_is_number(given.value)) return MALFORMED;
  is_exclusive |= json_is_true(sibling(given, is_min ? "exclusiveMinimum" : "exclusiveMaximum"));
  tighten_bound(is_min ? &given.into->min : &given.into->max,
                (number_bound){number_of(given.value), is_exclusive}, is_min ? 1 : -1);
  return NULL;
}

static const char *read_multiple(keyword given) {
  if (divisor_of(json_number_value(given.value), &given.into->multiple_of)) return NULL;
  return "must be above 0, and at most 100000 without its decimal point";
}

static const char *read_count(keyword given) {
  double count = json_number_value(given.value);
  if (!json_is_number(given.value) || count < 0 || count != floor(count)) return MALFORMED;
  count_range *range = strstr(given.name, "Length")  ? &given.into->length
                       : strstr(given.name, "Items") ? &given.into->item_count
                                                     : &given.into->key_count;
  *(strstr(given.name, "min") ? &range->min : &range->max) = (int32_t)MIN(count, UNBOUNDED);
  return NULL;
}

// ---- Strings

static const char *check_pattern(reader *self, span pattern) {
  expr unused;
  self->pattern_fault = with_context(
      regex_compile(self->document->pool, pattern, REGEX_ANYWHERE, SPELLING_JSON, &unused),
      "cannot be enforced");
  return self->pattern_fault.code == STATUS_OK ? NULL : self->pattern_fault.message;
}

static const char *read_pattern(keyword given) {
  if (!json_is_string(given.value)) return MALFORMED;
  const char *fault = check_pattern(given.from, span_of_json(given.value));
  if (!fault) given.into->pattern = span_of_json(given.value);
  return fault;
}

static const char *read_format(keyword given) {
  const json_t *type = sibling(given, "type");
  if (type && !(types_named(type) & TYPE_STRING)) return NULL;  // as OpenAPI's "int32"
  given.into->format = string_format_pattern(span_of_json(given.value));
  // zod gives its own formats a pattern, which says all that they mean.
  return given.into->format || sibling(given, "pattern") ? NULL
                                                         : "names no format that is enforced";
}

// ---- Arrays and objects

static const char *read_items(keyword given) {
  bool is_tuple = json_is_array(sibling(given, "items"));
  if (is_named(given, "additionalItems") && !is_tuple) return NULL;
  if (is_named(given, "items") && is_tuple && sibling(given, "prefixItems")) return MALFORMED;
  if (is_named(given, "prefixItems") || (is_named(given, "items") && is_tuple)) {
    return read_list(given, &given.into->prefix_items);
  }
  return read_one(given, &given.into->other_items);
}

static const char *read_unique(keyword given) {
  given.into->has_unique_items = json_is_true(given.value);
  return json_is_boolean(given.value) ? NULL : MALFORMED;
}

static const char *read_properties(keyword given) {
  const char *name, *fault = json_is_object(given.value) ? NULL : MALFORMED;
  json_t *value;
  given.into->lists_properties = true;
  json_object_foreach(given.value, name, value) {
    if (!pool_borrow(given.from->document->pool, 4 * sizeof(map_entry))) break;
    if (!is_schema(value)) fault = MALFORMED;
    schema_member member = {span_of_text(name), schema_at(given.from, value)};
    if (is_named(given, "properties")) {
      schema_add_property(given.into, member.name, member.value);
    } else if (!fault) {
      fault = check_pattern(given.from, member.name);
      if (!fault) ARRAY_PUSH(&given.into->pattern_properties, member);
    }
  }
  return fault;
}

static const char *read_other_properties(keyword given) {
  return read_one(given, &given.into->other_properties);
}

static const char *read_property_names(keyword given) {
  return read_one(given, &given.into->property_names);
}

static const char *read_required(keyword given) {
  for (size_t i = 0; i < json_array_size(given.value); i++) {
    const json_t *name = json_array_get(given.value, i);
    if (!json_is_string(name)) return MALFORMED;
    ARRAY_PUSH(&given.into->required, span_of_json(name));
  }
  return json_is_array(given.value) ? NULL : MALFORMED;
}

// Without other schemas beside it, it means what "items" or "additionalProperties" does.
static const char *read_unevaluated(keyword given) {
  static const char *const others[] = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"};
  for (size_t i = 0; i < COUNT_OF(others); i++) {
    if (sibling(given, others[i])) return "is not supported beside a keyword that adds a schema";
  }
  schema *self = given.into;
  schema **target = strstr(given.name, "Items") ? &self->other_items : &self->other_properties;
  return *target ? NULL : read_one(given, target);
}

// ---- Combinations

static const char *read_all_of(keyword given) {
  return read_list(given, &given.into->all_of);
}

static const char *read_branches(keyword given) {
  if (!json_array_size(given.value)) return MALFORMED;
  schema *choice = new_conjunct(given);
  choice->is_one_of = is_named(given, "oneOf");
  // pydantic needs the tag even where it has a default, and so is not required.
  const json_t *tag = json_object_get(sibling(given, "discriminator"), "propertyName");
  if (choice->is_one_of && json_is_string(tag)) {
    schema *tagged = new_conjunct(given);
    ARRAY_PUSH(&tagged->required, span_of_json(tag));
  }
  return read_list(given, &choice->branches);
}

static const char *read_not(keyword given) {
  return read_one(given, &given.into->negated);
}

// "then" is: not if, or then. "else" is: if, or else.
static const char *read_consequence(keyword given) {
  if (!sibling(given, "if")) return NULL;
  if (!is_schema(sibling(given, "if")) || !is_schema(given.value)) return MALFORMED;
  schema *escape = schema_at(given.from, sibling(given, "if")), *choice = new_conjunct(given);
  if (is_named(given, "then")) escape = schema_add_not(given.from->document, escape);
  ARRAY_PUSH(&choice->branches, escape);
  ARRAY_PUSH(&choice->branches, schema_at(given.from, given.value));
  return NULL;
}

// Either the property is absent, or the value is an object that has it and meets its dependencies.
static const char *read_dependencies(keyword given) {
  const char *name;
  json_t *value;
  json_object_foreach(given.value, name, value) {
    if (!pool_ok(given.from->document->pool)) break;
    schema *absent = new_schema(given, ANY_TYPE), *present = new_schema(given, TYPE_OBJECT);
    schema_add_property(absent, span_of_text(name), new_schema(given, 0));
    ARRAY_PUSH(&present->required, span_of_text(name));
    if (is_schema(value)) {
      ARRAY_PUSH(&present->all_of, schema_at(given.from, value));
    } else if (read_required((keyword){given.from, present, given.name, value})) {
      return MALFORMED;
    }
    schema *choice = new_conjunct(given);
    ARRAY_APPEND(&choice->branches, ((schema *[]){absent, present}), 2);
  }
  return json_is_object(given.value) ? NULL : MALFORMED;
}

// ---- References

static const char *read_reference(keyword given) {
  const char *pointer = span_of_json(given.value).bytes;
  if (strcmp(pointer, "#") != 0 && strncmp(pointer, "#/", 2) != 0) {
    return "must be a JSON pointer into the same schema";
  }
  given.from->has_reference = true;
  const json_t *target = given.from->root;
  for (pointer++; *pointer && target;) {
    target = json_pointer_step(target, &pointer);
    given.from->has_inner_id |= json_is_string(json_object_get(target, "$id"));
  }
  if (!is_schema(target)) return "points to no schema";
  ARRAY_PUSH(&given.into->all_of, schema_at(given.from, target));
  return NULL;
}

static const char *read_id(keyword given) {
  given.from->has_inner_id |= given.into->source != given.from->root;
  return NULL;
}

static const char *read_dialect(keyword given) {
  return span_find(span_of_json(given.value), "//json-schema.org/") ? NULL : "is not a known draft";
}

// ---- Whole schemas

// Keywords are read in this order, so that the order of properties does not depend on the order of
// the keywords in the schema.
static const struct {
  const char *name;
  const char *(*read)(keyword given);
  bool only_includes;
} enforced[] = {
    {"type", read_type, false},
    {"enum", read_values, true},
    {"const", read_values, true},
    {"minimum", read_bound, false},
    {"maximum", read_bound, false},
    {"exclusiveMinimum", read_bound, false},
    {"exclusiveMaximum", read_bound, false},
    {"multipleOf", read_multiple, false},
    {"minLength", read_count, false},
    {"maxLength", read_count, false},
    {"minItems", read_count, false},
    {"maxItems", read_count, false},
    {"minProperties", read_count, false},
    {"maxProperties", read_count, false},
    {"pattern", read_pattern, false},
    {"format", read_format, false},
    {"prefixItems", read_items, false},
    {"items", read_items, false},
    {"additionalItems", read_items, false},
    {"uniqueItems", read_unique, false},
    {"properties", read_properties, false},
    {"patternProperties", read_properties, false},
    {"additionalProperties", read_other_properties, false},
    {"propertyNames", read_property_names, false},
    {"required", read_required, false},
    {"unevaluatedItems", read_unevaluated, false},
    {"unevaluatedProperties", read_unevaluated, false},
    {"$ref", read_reference, true},
    {"allOf", read_all_of, true},
    {"anyOf", read_branches, true},
    {"oneOf", read_branches, true},
    {"not", read_not, true},
    {"then", read_consequence, true},
    {"else", read_consequence, true},
    {"dependentRequired", read_dependencies, true},
    {"dependentSchemas", read_dependencies, true},
    {"dependencies", read_dependencies, true},
    {"$id", read_id, true},
    {"$schema", read_dialect, true},
};

// These say nothing of a value by themselves. Neither does any name that starts with "x-".
static const char *const annotations[] = {
    "title",
    "description",
    "default",
    "examples",
    "example",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
    "$defs",
    "definitions",
    "$anchor",
    "id",
    "if",
    "discriminator",
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
    "nullable",
    "enumNames",
    "externalDocs",
    "markdownDescription",
    "errorMessage",
    "propertyOrdering",
};

static bool is_known(const char *name) {
  for (size_t i = 0; i < COUNT_OF(enforced); i++) {
    if (strcmp(name, enforced[i].name) == 0) return true;
  }
  for (size_t i = 0; i < COUNT_OF(annotations); i++) {
    if (strcmp(name, annotations[i]) == 0) return true;
  }
  return strncmp(name, "x-", 2) == 0;
}

static void refuse(keyword given, const char *why) {
  schema_refuse(given.from->document, given.name, why);
  given.into->is_relaxed = true;
}

static void read_keywords(reader *self, schema *into) {
  keyword given = {.from = self, .into = into};
  json_object_foreach((json_t *)into->source, given.name, given.value) {
    if (!is_known(given.name)) refuse(given, "is not supported");
  }
  for (size_t i = 0; i < COUNT_OF(enforced); i++) {
    given.name = enforced[i].name;
    given.value = sibling(given, given.name);
    const char *fault = given.value ? enforced[i].read(given) : NULL;
    if (fault) refuse(given, fault);
    if (given.value && !enforced[i].only_includes) into->only_includes = false;
  }
  // If a pattern was dropped, the names that it covered must not fall to "additionalProperties".
  if (into->pattern_properties.count < json_object_size(sibling(given, "patternProperties"))) {
    into->other_properties = new_schema(given, ANY_TYPE);
  }
}

// Over HEIGHT_LIMIT for a schema that includes itself.
static int height_of(schema *self, int depth) {
  if (self->height) return self->height;
  if (depth > HEIGHT_LIMIT) return depth;
  self->height = HEIGHT_LIMIT + 1;
  int below = self->negated ? height_of(self->negated, depth + 1) : 0;
  const schema_list *lists[] = {&self->all_of, &self->branches};
  for (size_t list = 0; list < COUNT_OF(lists); list++) {
    for (size_t i = 0; i < lists[list]->count; i++) {
      int height = height_of(lists[list]->items[i], depth + 1);
      below = MAX(below, height);
    }
  }
  return self->height = below + 1;
}

schema *schema_read(schema_document *document, const json_t *root) {
  reader self = {.document = document, .root = root};
  expr_pool *pool = document->pool;
  schema *result = schema_at(&self, root);
  if (!is_schema(root)) pool_fail(pool, failure(STATUS_INVALID_ARGUMENT, "it is not an object"));
  for (size_t i = 0; i < document->all.count && pool_spend(pool, COUNT_OF(enforced)); i++) {
    if (json_is_object(document->all.items[i]->source))
      read_keywords(&self, document->all.items[i]);
  }
  if (self.has_reference && self.has_inner_id) {
    schema_refuse(document, "$id", "is supported only at the root of a schema that has \"$ref\"");
  }
  for (size_t i = 0; i < document->all.count && pool_ok(pool); i++) {
    if (height_of(document->all.items[i], 0) <= HEIGHT_LIMIT) continue;
    pool_fail(pool, failure(STATUS_INVALID_ARGUMENT,
                            "\"$ref\" leads back to itself, or on through over %d schemas",
                            HEIGHT_LIMIT));
  }
  map_deinit(&self.by_source);
  return result;
}
