// What a chat style holds, for the files that write prompts and read replies.
#pragma once

#include "text/chat/chat.h"
#include "text/chat/reply_formats.h"
#include "text/jinja/jinja.h"

struct chat_style {
  const tokenizer *vocabulary;
  status fault;                        // why the templates could not be loaded
  jinja_template *plain, *with_tools;  // the second may be NULL
  json_t *special_tokens;  // "bos_token" and the like, and the variables of `tool_prelude`

  // What was learned from the template's text, or by rendering test chats.
  bool knows_tools, knows_tool_calls, knows_developer;  // the last is the "developer" role
  bool has_typescript_tools;
  bool reads_thinking;              // it reads `thinking` in place of `enable_thinking`
  bool loses_late_system;           // it drops or refuses a system message that is not the first
  bool loses_tool_images;           // it drops or refuses the images of a tool's result
  bool loses_calls_beside_content;  // it shows a message's calls only if the content is null

  reasoning_format *reasoning;  // each is NULL if the template shows none that is known
  tool_call_format *calls;
};

// Whether a prompt ends by opening the reasoning, by closing it, or with neither.
typedef enum { REASONING_UNSAID, REASONING_OPEN, REASONING_CLOSED } reasoning_state;
reasoning_state reasoning_after(const chat_style *self, const int32_t *prompt, size_t count);
