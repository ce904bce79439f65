// What the reply parser must know of a tool, besides its name, to read a call's arguments.
//
// It is text, so that it can travel in a ReplyFormat. For a custom tool it is CUSTOM_SIGNATURE.
// Where a format writes values bare, it is a JSON object that gives each parameter's `value_types`,
// and under the key "" those of any other. Else it is empty.
#pragma once

#include <jansson.h>

#include "text/chat/chat.h"
#include "text/value_types.h"

#define CUSTOM_SIGNATURE "custom"

// Templates write a bare value with Jinja's `string`, so models spell these as Python does.
typedef struct {
  const char *json, *python;
} python_word;
extern const python_word python_words[3];

// For a function whose `parameters` are a JSON Schema, or NULL. The caller frees it.
char *function_signature(const chat_style *style, json_t *parameters);

// `signature` is parsed, or NULL.
value_types parameter_types(const json_t *signature, span key);
