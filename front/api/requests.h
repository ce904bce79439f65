// The conversation in each API's request: its messages, its tools and the format of its reply.
#pragma once

#include "front/api/conversation.h"

chat_request *read_chat_conversation(const fields *body);
chat_request *read_messages_conversation(const fields *body);

// A tool in a namespace is shown to the model as "NAMESPACE.NAME". `namespaces` is an object, and
// gets each such name with the length of its namespace.
chat_request *read_responses_conversation(const fields *body, json_t *namespaces);
