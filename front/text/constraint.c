#include "front/text/constraint.h"

#include "front/text/spans.h"
#include "text/chat/reply_rules.h"

// NULL unless it is UTF-8.
static json_t *string_of(byte_string text) {
  return json_stringn(span_of_bytes(text).bytes, text.len);
}

static json_t *choices_of(const Sheaf__V1__Constraint *given) {
  json_t *list = json_array();
  for (size_t i = 0; i < given->n_choices; i++) {
    if (json_array_append_new(list, string_of(given->choices[i])) == 0) continue;
    json_decref(list);
    return NULL;
  }
  return list;
}

status constraint_to_json(const Sheaf__V1__Constraint *given, json_t **out) {
  *out = NULL;
  int count = !!given->json_schema.len + !!given->regex.len + !!given->n_choices;
  if (!count) return ok();
  if (count > 1) {
    return failure(STATUS_INVALID_ARGUMENT,
                   "only one of a schema, a regex and choices may be given");
  }
  *out = given->n_choices   ? json_pack("{so}", "choices", choices_of(given))
         : given->regex.len ? json_pack("{so}", "regex", string_of(given->regex))
                            : json_pack("{so}", "schema", string_of(given->json_schema));
  return *out ? ok() : failure(STATUS_INVALID_ARGUMENT, "the schema, regex or choice is not UTF-8");
}

status constraint_grammar(const decode_request *request, char **out) {
  *out = NULL;
  json_t *constraint = NULL;
  if (request->constraint) TRY(constraint_to_json(request->constraint, &constraint));
  if (!constraint) return ok();
  *out = completion_grammar(constraint);
  json_decref(constraint);
  if (!request->reply_format) return ok();
  return failure(STATUS_INVALID_ARGUMENT,
                 "constraint is not for a chat, which has its own json_schema, regex and choices");
}
