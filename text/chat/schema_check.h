// xgrammar skips some keywords of JSON Schema, which would let through what the schema forbids.
#pragma once

#include <jansson.h>

#include "base/status.h"

// Fails, naming the keyword, unless all of the schema would be enforced.
MUST_USE status check_schema(json_t *schema);
