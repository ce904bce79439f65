// Rewrites a conversation's messages into a shape that the model's template takes whole.
//
// Clients send what OpenAI's and Anthropic's APIs allow. Templates know less: given the rest they
// raise an error, or drop it silently. What a template does take is left as it is.
#pragma once

#include "text/chat/chat.h"

// Changes the list, and the messages in it.
MUST_USE status adapt_history(const chat_style *style, json_t *messages);

bool is_role(span word);
