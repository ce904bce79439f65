// Text in which a control token is told from the same characters: a mark comes before its name.
//
// Grammars are written in it. JSON has no place for the mark, so no control token can land in it.
#pragma once

#include "text/tokenizer/tokenizer.h"

#define MARK "\1"

// Gemma's quotation mark.
#define GEMMA_QUOTE "<|\"|>"

// Appends nothing for an ordinary token that holds the mark.
void append_marked(byte_array *out, const tokenizer *vocabulary, int32_t token);

// Appends a phrase as plain text.
void append_unmarked(byte_array *out, const char *phrase);

// A copy of `phrase` without the marks on names that are not tokens of this vocabulary.
char *spell_phrase(const tokenizer *vocabulary, const char *phrase);
