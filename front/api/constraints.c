#include "front/api/constraints.h"

// A completion's constraint is copied on the loop, for each choice and in each layer.
enum { CONSTRAINT_LIMIT_BYTES = 1 << 20, STRING_LIMIT = 1 << 15 };

static byte_string any_object_schema(void) {
  return byte_string_of(format_string("{\"type\":\"object\",\"additionalProperties\":true}"));
}

byte_string read_format(const fields *format, const fields *holder) {
  const json_t *type = string_field(format, "type");
  if (is_blank(format->object) || is_word(type, "text")) return (byte_string){0};
  if (is_word(type, "json_object")) return any_object_schema();
  const json_t *schema = object_field(holder, "schema").object;
  if (!is_word(type, "json_schema") || !schema) {
    fields_refuse(format, "the format must be text, json_object, or json_schema with a schema");
  }
  return copy_as_json(schema);
}

// Returns how many kinds of constraint it asks for.
static int read_structured_outputs(const fields *body, Sheaf__V1__Constraint *out) {
  fields asked = object_field(body, "structured_outputs");
  static const char *const unsupported[] = {"grammar", "structural_tag", "whitespace_pattern"};
  for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
    if (is_blank(any_field(&asked, unsupported[i]))) continue;
    fields_refuse(body, "structured_outputs takes json, regex or choice, not %s", unsupported[i]);
  }
  const json_t *schema = any_field(&asked, "json"), *choices = list_field(&asked, "choice");
  bool is_any_object = flag_field(&asked, "json_object", false);
  if (schema) {
    out->json_schema = json_is_string(schema) ? copy_string(schema) : copy_as_json(schema);
  } else if (is_any_object) {
    out->json_schema = any_object_schema();
  }
  out->regex = copy_string(string_field(&asked, "regex"));
  if ((choices && is_blank(choices)) || (any_field(&asked, "regex") && !out->regex.len)) {
    fields_refuse(body, "the regex or choice of structured_outputs is empty");
  }
  for (size_t i = 0; i < json_array_size(choices); i++) {
    const json_t *each = json_array_get(choices, i);
    if (!json_is_string(each)) fields_refuse(body, "choice must be a list of strings");
    APPEND_TO(out, choices, copy_string(each));
  }
  return (out->json_schema.len > 0) + (schema && is_any_object) + (out->regex.len > 0) +
         (out->n_choices > 0);
}

Sheaf__V1__Constraint *read_asked_constraint(const fields *body) {
  Sheaf__V1__Constraint *made = NEW_MESSAGE(constraint);
  int count = read_structured_outputs(body, made);
  fields format = object_field(body, "response_format"),
         holder = object_field(&format, "json_schema");
  byte_string schema = read_format(&format, &holder);
  if (schema.len) {
    free(made->json_schema.data);
    made->json_schema = schema;
    count++;
  }
  if (count > 1) {
    fields_refuse(body, "response_format and structured_outputs may set only one constraint");
  }
  if (made->n_choices > STRING_LIMIT ||
      protobuf_c_message_get_packed_size(&made->base) > CONSTRAINT_LIMIT_BYTES) {
    fields_refuse(body, "a constraint may have %d MiB, and a choice %d strings",
                  CONSTRAINT_LIMIT_BYTES >> 20, STRING_LIMIT);
  }
  if (count) return made;
  message_free(&made->base);
  return NULL;
}

void read_chat_constraint(chat_request *chat, const fields *body) {
  Sheaf__V1__Constraint *asked = read_asked_constraint(body);
  if (!asked) return;
  chat->json_schema = asked->json_schema;
  chat->regex = asked->regex;
  chat->choices = asked->choices;
  chat->n_choices = asked->n_choices;
  free(asked);
}
