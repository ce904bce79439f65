// A tool's signature: what the reply parser needs, besides the tool's name, to read a call's
// arguments.
//
// It is a string, so that it can travel in a sheaf.v1.ReplyFormat. For a custom tool it is
// CUSTOM_SIGNATURE. For ARGUMENTS_TAGGED formats, whose strings have no quotes, it is a JSON object
// from each parameter's name to its `value_types`, with those of additional properties under the
// key "". Otherwise it is empty.
#pragma once

#include <jansson.h>

#include "text/chat/chat.h"
#include "text/value_types.h"

#define CUSTOM_SIGNATURE "custom"

// Templates write unquoted values with Jinja's `string`, so models spell these as Python does.
typedef struct {
  const char *json, *python;
} python_word;
extern const python_word python_words[3];

// `parameters` is the function's JSON Schema, or NULL. The caller frees the result.
char *function_signature(const chat_style *style, json_t *parameters);

// `signature` is the parsed signature, or NULL. A parameter that it does not cover has any type.
value_types parameter_types(const json_t *signature, span key);
