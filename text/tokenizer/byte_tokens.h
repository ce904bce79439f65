// The two ways in which a vocabulary of UTF-8 strings spells raw bytes.
#pragma once

#include "text/span.h"

// Byte-level BPE, as in GPT-2: each byte is written as a printable character, its "letter".
void append_byte_letters(byte_array *out, span bytes);

// The reverse. A token with any other character in it is appended as it is.
void append_bytes_of_letters(byte_array *out, span token);

// SentencePiece's way: a token such as "<0x0A>". Any other is appended as it is.
void append_bytes_of_token(byte_array *out, span token);
