// A Decode's reply, or several merged, as a choice in the OpenAI API's responses and chunks.
#pragma once

#include "front/http/completion_request.h"

// What earlier chunks of the choice have held. Starts zeroed but for the index.
typedef struct {
  size_t index;
  size_t chunks, tool_calls, characters;
} choice_progress;

json_t *choice_json(const completion_request *asked, choice_progress *progress,
                    const decode_reply *reply);
