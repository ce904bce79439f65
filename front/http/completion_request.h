// What a request to /v1/chat/completions or /v1/completions asks for.
#pragma once

#include "base/memory.h"
#include "front/http/fields.h"
#include "rpc/inference.h"

typedef struct {
  bool is_chat;
  decode_request *request;  // all but the prompt
  ARRAY(Sheaf__V1__Prompt *) prompts;
  int choices_each;
  bool echo, stream;
  bool final_usage, running_usage;  // in a stream
} completion_request;

void read_completion_request(const fields *body, bool is_chat, completion_request *out);
void completion_request_deinit(completion_request *self);
