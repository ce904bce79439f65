// JSON pointers as a schema's "$ref" has them: in a URI's fragment, so with %XX escapes too.
#pragma once

#include <jansson.h>

// `*pointer` is at a slash, and moves past the name after it. Returns that member or item of
// `from`, or NULL.
json_t *json_pointer_step(const json_t *from, const char **pointer);
