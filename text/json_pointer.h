// JSON pointers as they appear in a schema's "$ref": in a URI fragment, so also with %XX escapes.
#pragma once

#include <jansson.h>

// `*pointer` is at a slash, and moves past the name after it. Returns that member or item of
// `from`, or NULL.
json_t *json_pointer_step(const json_t *from, const char **pointer);
