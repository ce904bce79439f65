// A Decode's reply, or several merged, as a choice in the OpenAI API's responses and chunks.
#pragma once

#include "coordinator/http/order.h"

// What earlier chunks of the choice have held. Starts zeroed but for the index.
typedef struct {
  size_t index;
  size_t chunks, tool_calls, characters;
} choice_progress;

json_t *choice_json(const order *asked, choice_progress *progress, const decode_reply *reply);
