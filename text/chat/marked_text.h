// Marked text: text in which each control token is written as the byte MARK and then its name. That
// tells the token "<think>" from the same characters as ordinary text.
//
// Reply formats and grammars are written in it. MARK is not valid in JSON, so a grammar never
// allows a control token within JSON.
#pragma once

#include "text/tokenizer/tokenizer.h"

#define MARK "\1"

// Gemma's quotation mark.
#define GEMMA_QUOTE "<|\"|>"

// Appends a token as marked text. An ordinary token that contains MARK appends nothing.
void append_marked(byte_array *out, const tokenizer *vocabulary, int32_t token);

// Appends marked text without its marks.
void append_unmarked(byte_array *out, const char *phrase);

// A copy of `phrase` that keeps a mark only where this vocabulary has that control token. The
// caller frees it.
char *spell_phrase(const tokenizer *vocabulary, const char *phrase);
