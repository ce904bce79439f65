// Escapes text for use within a JSON string.
#pragma once

#include "text/span.h"

// Escapes only what JSON requires, as Python's `json.dumps` does without `ensure_ascii`.
void append_json_escaped(byte_array *out, span text);
