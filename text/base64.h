#pragma once

#include "text/span.h"

// Appends the bytes that `text` stands for. It may be broken into lines, and lack its padding.
// False if it is empty, or is not base64.
MUST_USE bool append_base64_bytes(byte_array *out, span text);
