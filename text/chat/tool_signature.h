// What the reply parser must know of a tool, besides its name, to read a call's arguments.
//
// It is text, so that it can travel in a ReplyFormat. For a custom tool it is CUSTOM_SIGNATURE.
// Where a format writes values bare, it is a JSON object that gives each parameter's `value_types`,
// and under the key "" those of any other. Else it is empty.
#pragma once

#include <jansson.h>

#include "text/chat/chat.h"

#define CUSTOM_SIGNATURE "custom"

typedef enum {
  TYPE_STRING = 1,
  TYPE_NULL = 2,
  TYPE_BOOLEAN = 4,
  TYPE_INTEGER = 8,
  TYPE_FRACTION = 16,  // any other number
  TYPE_ARRAY = 32,
  TYPE_OBJECT = 64,
  ANY_TYPE = 127,
} value_type;

typedef unsigned value_types;

// For a function whose `parameters` are a JSON Schema, or NULL. The caller frees it.
char *function_signature(const chat_style *style, json_t *parameters);

// `signature` is parsed, or NULL.
value_types parameter_types(const json_t *signature, span key);
