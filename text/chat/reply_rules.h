// The grammar that holds a reply to a constraint or to its tools, once any reasoning has ended.
//
// It has the form that text/grammar/grammar_reader.h describes, over marked text
// (text/chat/marked_text.h). Schemas and patterns are checked when a worker compiles it.
#pragma once

#include "text/chat/chat.h"

typedef struct {
  json_t *constraint;  // optional: a "schema", "regex" or "choices" part, for the text
  json_t *tools;       // those that may be called, in OpenAI's form
  bool must_call;
  bool one_call;
} reply_rules;

// NULL if any reply will do. The caller frees each result.
char *reply_grammar(const chat_style *style, const reply_rules *rules, const token_array *prompt);

// For a reply that is not to a chat.
char *completion_grammar(json_t *constraint);
