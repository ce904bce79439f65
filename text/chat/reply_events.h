// A parsed reply, as a series of blocks of text, reasoning or a tool call. Each block is a start
// event, any number of deltas and an end event.
#pragma once

#include "text/span.h"

typedef enum {
  BLOCK_NONE,
  BLOCK_TEXT,
  BLOCK_REASONING,
  BLOCK_TOOL_CALL,         // its deltas add up to JSON arguments
  BLOCK_CUSTOM_TOOL_CALL,  // its deltas add up to free text
} block_type;

typedef enum { EVENT_START = 1, EVENT_DELTA, EVENT_END } event_type;

typedef struct {
  event_type type;
  block_type block;
  bool incomplete;  // at the end of a call: it was cut short or is malformed
  // The event's range in `reply_events.text`. For a call's start that is the tool's name, and for
  // the end of an incomplete call it is all that the model wrote for the call.
  size_t text_start, text_end;
  size_t token_count;  // as in sheaf.v1.ReplyEvent; the parser sees no tokens, and leaves it 0
} block_event;

// Starts zeroed.
typedef struct {
  ARRAY(block_event) list;
  byte_array text;
  block_type open;
} reply_events;

void reply_events_deinit(reply_events *self);

// Forgets the events, but not which block is open.
void reply_events_clear(reply_events *self);

// Ends the open block first.
void start_block(reply_events *self, block_type block, span name);

// Adds to the open block. Deltas that follow one another become one.
void add_delta(reply_events *self, span text);

// Does nothing if no block is open.
void end_block(reply_events *self);
void end_incomplete_call(reply_events *self, span source);

static inline span event_text(const reply_events *self, const block_event *event) {
  if (event->text_start == event->text_end) return SPAN("");
  return span_slice(span_of(&self->text), event->text_start, event->text_end);
}

static inline bool is_call(block_type block) {
  return block == BLOCK_TOOL_CALL || block == BLOCK_CUSTOM_TOOL_CALL;
}
