// Reads a request's structured output: a JSON Schema, a regular expression or a list of choices.
#pragma once

#include "front/api/conversation.h"

// A JSON Schema, or nothing for plain text. `format` has the type, and `holder` has the schema if
// that is json_schema. The caller frees it.
byte_string read_format(const fields *format, const fields *holder);

// Reads `response_format` and vLLM's `structured_outputs`. NULL: they ask for nothing.
Sheaf__V1__Constraint *read_asked_constraint(const fields *body);

// The same, for a chat.
void read_chat_constraint(chat_request *chat, const fields *body);
