#include "text/chat/schema_check.h"

#include "text/tokenizer/json_fields.h"

static const char *const skipped[] = {
    "not",         "if",       "dependentRequired", "dependentSchemas", "dependencies",
    "uniqueItems", "contains", "multipleOf",        "$dynamicRef",      NULL,
};

// Where one of the first list stands, those of the second are skipped.
static const char *const combiners[] = {"$ref", "anyOf", "oneOf", "allOf", NULL};
static const char *const shapes[] = {"properties", "required", "items",     "pattern",
                                     "minimum",    "maximum",  "minLength", "maxLength",
                                     "minItems",   "maxItems", NULL};
static const char *const patterns[] = {"pattern", "format", NULL};
static const char *const lengths[] = {"minLength", "maxLength", NULL};

// These hold one schema or a list of them, and these an object of them.
static const char *const holders[] = {"items",
                                      "prefixItems",
                                      "additionalProperties",
                                      "unevaluatedProperties",
                                      "unevaluatedItems",
                                      "propertyNames",
                                      "anyOf",
                                      "oneOf",
                                      "allOf",
                                      NULL};
static const char *const tables[] = {"properties", "patternProperties", "$defs", "definitions",
                                     NULL};

static const char *first_of(const json_t *schema, const char *const *keywords) {
  for (; *keywords; keywords++) {
    const json_t *value = json_object_get(schema, *keywords);
    if (value && !(json_is_false(value) && strcmp(*keywords, "uniqueItems") == 0)) return *keywords;
  }
  return NULL;
}

static status refuse(const char *keyword, const char *when) {
  return failure(STATUS_INVALID_ARGUMENT, "the schema's \"%s\"%s is not supported", keyword, when);
}

static status check_keywords(const json_t *schema) {
  if (first_of(schema, skipped)) return refuse(first_of(schema, skipped), "");
  if (first_of(schema, combiners) && first_of(schema, shapes)) {
    return refuse(first_of(schema, shapes), " beside $ref, anyOf, oneOf or allOf");
  }
  if (first_of(schema, patterns) && first_of(schema, lengths)) {
    return refuse(first_of(schema, lengths), " beside a pattern or a format");
  }
  if (json_array_size(json_object_get(schema, "allOf")) > 1) return refuse("allOf", " of several");
  if (json_object_get(schema, "oneOf") && !json_object_get(schema, "discriminator")) {
    return refuse("oneOf", " without a discriminator");
  }
  if (json_object_get(schema, "$ref") && !field_is(schema, "$ref", "#") &&
      strncmp(text_field(schema, "$ref").bytes, "#/", 2) != 0) {
    return refuse("$ref", " to another document");
  }
  return ok();
}

status check_schema(json_t *schema) {
  for (size_t i = 0; i < json_array_size(schema); i++) TRY(check_schema(json_array_get(schema, i)));
  if (!json_is_object(schema)) return ok();
  TRY(check_keywords(schema));
  for (const char *const *key = holders; *key; key++)
    TRY(check_schema(json_object_get(schema, *key)));
  for (const char *const *key = tables; *key; key++) {
    const char *name;
    json_t *member;
    json_object_foreach(json_object_get(schema, *key), name, member) TRY(check_schema(member));
  }
  return ok();
}
