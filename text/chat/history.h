// Rewrites a conversation's messages so that the model's template shows all of them.
//
// Clients send whatever OpenAI's and Anthropic's APIs allow. Templates handle less, and raise an
// error on the rest or drop it silently. What a template does handle is left unchanged.
#pragma once

#include "text/chat/chat.h"

// Changes the list, and the messages in it.
MUST_USE status adapt_history(const chat_style *style, json_t *messages);

bool is_role(span word);
