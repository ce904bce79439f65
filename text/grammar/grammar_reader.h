// Reads a grammar, which is the JSON {"reply": PART, "notation": {...}}. The notation says how the
// model writes tool arguments, with the fields in text/grammar/json_values.h. A PART is one of:
//
//     "text"                                 that text
//     [PART, ...]                            each in turn
//     {"any_of": [PART, ...]}
//     {"list": PART, "between": PART}        one or more
//     {"text_without": ["text", ...]}        any bytes that hold none of these
//     {"regex": "pattern"}                   a whole match
//     {"choices": ["text", ...]}             one of these, which a client wrote
//     {"schema": "text"}                     JSON that matches the schema in the text
//     {"arguments": SCHEMA, "tool": "name", "strict": true, "signature": {...}}
//
// An object's first key gives its kind. Without "strict", keywords of the arguments' schema that
// cannot be enforced are ignored, where they would otherwise be an error.
#pragma once

#include "text/grammar/expr.h"

// Errors set the fault of the pool, which must be new. If the grammar fails, as by exceeding a
// limit, it is read again with any JSON object allowed as the arguments of tools that are not
// strict.
expr grammar_read(expr_pool *pool, span grammar);
