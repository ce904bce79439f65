// Builds the grammar for structured output and for required or strict tool calls. Reasoning, which
// comes first, stays free text.
//
// The grammar is JSON in the form that text/grammar/grammar_reader.h describes, and matches marked
// text (text/chat/marked_text.h). Schemas and patterns are checked only when a worker compiles it.
#pragma once

#include "text/chat/chat.h"

typedef struct {
  json_t *constraint;  // optional: a "schema", "regex" or "choices" part, for the text
  json_t *tools;       // those that may be called, in OpenAI's form
  bool must_call;
  bool one_call;
} reply_rules;

// Returns NULL if the reply needs no grammar. The caller frees the result.
char *reply_grammar(const chat_style *style, const reply_rules *rules, const token_array *prompt);

// The grammar of a plain completion, which is the constraint alone. The caller frees it.
char *completion_grammar(json_t *constraint);
