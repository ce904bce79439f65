#include "front/text/reply_writer.h"

#include <assert.h>

#include "base/random.h"
#include "front/text/spans.h"

#define SAME_NUMBER(ours, theirs) static_assert((int)(ours) == (int)SHEAF__V1__##theirs, #ours)
SAME_NUMBER(BLOCK_TEXT, BLOCK_TYPE__BLOCK_TYPE_TEXT);
SAME_NUMBER(BLOCK_REASONING, BLOCK_TYPE__BLOCK_TYPE_REASONING);
SAME_NUMBER(BLOCK_TOOL_CALL, BLOCK_TYPE__BLOCK_TYPE_TOOL_CALL);
SAME_NUMBER(BLOCK_CUSTOM_TOOL_CALL, BLOCK_TYPE__BLOCK_TYPE_CUSTOM_TOOL_CALL);
SAME_NUMBER(EVENT_START, EVENT_TYPE__EVENT_TYPE_BLOCK_START);
SAME_NUMBER(EVENT_DELTA, EVENT_TYPE__EVENT_TYPE_DELTA);
SAME_NUMBER(EVENT_END, EVENT_TYPE__EVENT_TYPE_BLOCK_END);

void reply_writer_deinit(reply_writer *self) {
  free(self->tool.items);
  free(self->arguments.items);
  free(self->text.items);
  free(self->reasoning.items);
  free(self->events.items);
  free((void *)self->event_list.items);
  free((void *)self->whole_calls.items);
}

static void start_call(reply_writer *self, span tool) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  uint64_t bits = secret_bits();
  for (int i = 0; i < CALL_ID_LENGTH; i++, bits /= sizeof letters - 1) {
    self->call_id[i] = letters[bits % (sizeof letters - 1)];
  }
  self->tool.count = self->arguments.count = 0;
  append_span(&self->tool, tool);
}

static void add_whole_call(reply_writer *self, bool is_custom) {
  Sheaf__V1__ToolCall whole = SHEAF__V1__TOOL_CALL__INIT;
  whole.id = bytes_of_span((span){self->call_id, CALL_ID_LENGTH});
  whole.name = bytes_of_span(span_of(&self->tool));
  whole.arguments = bytes_of_span(span_of(&self->arguments));
  whole.custom = is_custom;
  ARRAY_PUSH(&self->whole_calls, (Sheaf__V1__ToolCall *)message_copy(&whole.base));
}

// To `text`, `reasoning` or `tool_calls`.
static void add_to_totals(reply_writer *self, const block_event *event, span text) {
  if (!is_call(event->block) || event->incomplete) {
    append_span(event->block == BLOCK_REASONING ? &self->reasoning : &self->text, text);
  } else if (event->type == EVENT_START) {
    start_call(self, text);
  } else if (event->type == EVENT_DELTA) {
    append_span(&self->arguments, text);
  } else {
    add_whole_call(self, event->block == BLOCK_CUSTOM_TOOL_CALL);
  }
}

// `events` has room, so that what points into it stays valid.
static void add_event(reply_writer *self, const block_event *event, span text) {
  sent_event *sent = &self->events.items[self->events.count++];
  sent->message = (reply_event)SHEAF__V1__REPLY_EVENT__INIT;
  sent->message.type = (Sheaf__V1__EventType)event->type;
  sent->message.block = (Sheaf__V1__BlockType)event->block;
  sent->message.incomplete = event->incomplete;
  sent->message.token_count = event->token_count;
  if (event->type == EVENT_DELTA) sent->message.text = bytes_of_span(text);
  if (event->type == EVENT_START && is_call(event->block)) {
    memcpy(sent->call_id, self->call_id, CALL_ID_LENGTH);
    sent->message.call_id = bytes_of_span((span){sent->call_id, CALL_ID_LENGTH});
    sent->message.tool = bytes_of_span(text);
  }
  ARRAY_PUSH(&self->event_list, &sent->message);
}

void send_reply(reply_writer *self, call *incoming, decode_reply reply,
                const reply_events *events) {
  self->text.count = self->reasoning.count = self->events.count = self->event_list.count = 0;
  ARRAY_RESERVE(&self->events, events->list.count);
  for (size_t i = 0; i < events->list.count; i++) {
    const block_event *event = &events->list.items[i];
    add_to_totals(self, event, event_text(events, event));
    if (event->block) add_event(self, event, event_text(events, event));
  }
  reply.text = bytes_of_span(span_of(&self->text));
  reply.reasoning = bytes_of_span(span_of(&self->reasoning));
  reply.events = self->event_list.items;
  reply.n_events = self->event_list.count;
  reply.tool_calls = self->whole_calls.items;
  reply.n_tool_calls = self->whole_calls.count;
  call_reply(incoming, &reply.base);
  while (self->whole_calls.count) {
    message_free(&self->whole_calls.items[--self->whole_calls.count]->base);
  }
}
