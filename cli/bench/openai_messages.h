// The JSON that the OpenAI client sends and reads. What it reads becomes replies to a call.
#pragma once

#include "rpc/inference.h"
#include "text/span.h"

// The caller frees it.
char *completion_body(const decode_request *request);

// Starts zeroed.
typedef struct {
  uint32_t tokens, cached_tokens;
  bool finished;
} completion_stream;

MUST_USE status read_event_line(completion_stream *self, call *incoming, span line);
MUST_USE status end_events(const completion_stream *self, call *incoming);

MUST_USE status read_model_list(call *incoming, span text);
