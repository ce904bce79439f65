// Parses untrusted JSON, from a client or a model. Any thread may call it.
//
// jansson's tree can take 80 times the memory of a text such as "[{},{},...]", so the depth and the
// number of values are checked before parsing.
#pragma once

#include <jansson.h>
#include <stddef.h>

#include "base/status.h"

enum { JSON_INPUT_DEPTH = 64, JSON_INPUT_CONTAINERS = 1 << 17, JSON_INPUT_ITEMS = 1 << 20 };

// Parses any value. Text that is malformed or past a limit is INVALID_ARGUMENT. An integer beyond
// 64 bits, as schemas have for bounds, becomes a real.
MUST_USE status json_parse_input(const void *text, size_t size_bytes, json_t **out);
