// JSON from a client or a model. Any thread may call it.
//
// jansson takes 80 times the size of a text such as "[{},{},...]", so the shape is checked first.
#pragma once

#include <jansson.h>
#include <stddef.h>

#include "base/status.h"

enum { JSON_INPUT_DEPTH = 64, JSON_INPUT_CONTAINERS = 1 << 17, JSON_INPUT_ITEMS = 1 << 20 };

// Parses any value. Text that is malformed or past a limit is INVALID_ARGUMENT. An integer beyond
// 64 bits, as schemas have for bounds, becomes a real.
MUST_USE status json_parse_input(const void *text, size_t size_bytes, json_t **out);
