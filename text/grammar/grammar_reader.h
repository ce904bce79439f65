// Reads a grammar, which is the JSON {"reply": PART, "notation": {...}}. The notation is that of
// tools' arguments, with the fields that text/grammar/json_values.h gives it. A PART is one of:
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
// An object's first key gives its kind. Arguments that are not strict keep to as much of their
// schema as can be enforced.
#pragma once

#include "text/grammar/expr.h"

// Faults go to the pool, which must be new. If the grammar is past a limit, it is read again with
// any object for the arguments that are not strict.
expr grammar_read(expr_pool *pool, span grammar);
