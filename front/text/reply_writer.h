// Sends a Decode's replies, with the fields that hold text filled in from events.
#pragma once

#include "rpc/inference.h"
#include "text/chat/reply_events.h"

// Mistral's templates take no other length.
enum { CALL_ID_LENGTH = 9 };

typedef struct {
  reply_event message;
  char call_id[CALL_ID_LENGTH];
} sent_event;

// Starts zeroed.
typedef struct {
  // The call that is open.
  char call_id[CALL_ID_LENGTH];
  byte_array tool, arguments;

  // Of the reply that is being sent.
  byte_array text, reasoning;
  ARRAY(sent_event) events;
  ARRAY(reply_event *) event_list;
  ARRAY(Sheaf__V1__ToolCall *) whole_calls;
} reply_writer;

void reply_writer_deinit(reply_writer *self);

void send_reply(reply_writer *self, call *incoming, decode_reply reply, const reply_events *events);
