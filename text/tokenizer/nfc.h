// Unicode's composed normal form, as `tokenizers` computes it, in O(n log n) time.
#pragma once

#include "text/span.h"

// Appends the NFC form of valid UTF-8.
void append_nfc(byte_array *out, span text);
