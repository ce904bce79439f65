// Compiles a schema into one expression, which matches the text of each valid value.
//
// Values nest at most NESTING_LIMIT levels, which makes even a recursive schema regular.
#pragma once

#include "text/grammar/schema.h"

enum { NESTING_LIMIT = 32 };

// How values are written. Zeroed, it is JSON.
typedef struct {
  // If set, this is Gemma's notation: strings are unescaped between two of these, keys are unquoted
  // and sorted, and there is no white space.
  span quote;
  // If set, the outermost object is (before_key KEY after_key VALUE after_value)*, in which a
  // string has no quotes. Any other value is JSON, and follows `after_json_key` if that is set.
  span before_key, after_key, after_json_key, after_value;
  // The types that the reply parser gives those values (text/chat/tool_signature.h).
  json_t *signature;
} notation;

expr expr_json_values(schema_document *document, schema *root, value_types types,
                      const notation *how);
