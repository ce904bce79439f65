// The values of JSON Schema's "format" that are enforced.
#pragma once

#include "text/span.h"

// A regular expression for a whole string of that format, or NULL if there is none.
const char *string_format_pattern(span name);
