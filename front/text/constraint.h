// Turns a request's structured output (a JSON Schema, a regular expression or a list of choices)
// into what text/ needs to build its grammar.
#pragma once

#include <jansson.h>

#include "rpc/inference.h"

// `*out` is for `reply_rules`, and NULL if no field is set.
MUST_USE status constraint_to_json(const Sheaf__V1__Constraint *given, json_t **out);

// The grammar for a Decode's `constraint`, or NULL. The caller frees it.
MUST_USE status constraint_grammar(const decode_request *request, char **out);
