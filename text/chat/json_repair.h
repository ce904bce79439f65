// Parses the arguments of a tool call in a chat's history. A model wrote them, so they may not be
// valid JSON.
#pragma once

#include <jansson.h>

#include "text/span.h"

// Always returns an object. A truncated or malformed one is closed where it stops being JSON, and a
// number or string that jansson cannot hold becomes a string of its source text. Anything that is
// not an object becomes {}.
json_t *repair_arguments(span text);
