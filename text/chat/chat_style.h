// What a chat style holds, for the files that write prompts and read replies.
#pragma once

#include "text/chat/chat.h"
#include "text/chat/dialect.h"
#include "text/jinja/jinja.h"

enum { TURN_LIMIT = 2 * DIALECT_TURNS };

struct chat_style {
  const tokenizer *vocabulary;
  status fault;
  jinja_template *plain, *with_tools;  // the second may be NULL
  json_t *special_tokens;
  bool knows_tools, knows_developer;

  const reasoning_dialect *reasoning;  // each is NULL if the template shows none that is known
  const call_dialect *calls;
  reply_turn turns[TURN_LIMIT];    // of both
  bool turns_on_text[TURN_LIMIT];  // its marker is no control token
  size_t turn_count;
};

// What a prompt's end says of the reasoning to come.
typedef enum { REASONING_UNSAID, REASONING_OPEN, REASONING_CLOSED } reasoning_state;
reasoning_state reasoning_after(const chat_style *self, const int32_t *prompt, size_t count);
