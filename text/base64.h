#pragma once

#include "text/span.h"

// Decodes `text` and appends the bytes. It may have line breaks, and may lack its padding. Returns
// false if it is empty or is not base64.
MUST_USE bool append_base64_bytes(byte_array *out, span text);
