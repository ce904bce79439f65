// Each reads the text of a tool call in one family's form, as text/chat/dialect.h describes.
#pragma once

#include <jansson.h>

#include "text/span.h"

// {"name": "f", "arguments": {...}}, or a list of those. Llama says "parameters".
json_t *read_json_calls(span header, span text);

// The header holds "to=functions.f", and the text is the arguments.
json_t *read_harmony_call(span header, span text);

// call:f{key:<|"|>text<|"|>,other:[1,true]}
json_t *read_gemma_call(span header, span text);
