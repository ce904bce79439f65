// The grammar that holds a reply to a schema or to its tools, once any reasoning has ended.
//
// It is one of xgrammar's structural tags, over marked text (text/chat/marked_text.h).
#pragma once

#include "text/chat/chat.h"

typedef struct {
  json_t *schema;  // optional: what the content must match
  json_t *tools;   // those that may be called, in OpenAI's form
  bool must_call;
  bool one_call;
} reply_rules;

// `*out`, which the caller frees, is NULL if any reply will do. A schema with a keyword that would
// not be enforced is INVALID_ARGUMENT.
MUST_USE status reply_grammar(const chat_style *style, const reply_rules *rules,
                              const token_array *prompt, char **out);
