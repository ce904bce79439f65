#include "text/chat/reply_events.h"

void reply_events_deinit(reply_events *self) {
  free(self->list.items);
  free(self->text.items);
}

void reply_events_clear(reply_events *self) {
  self->list.count = self->text.count = 0;
}

static void add_event(reply_events *self, event_type type, span text, bool incomplete) {
  size_t start = self->text.count;
  append_span(&self->text, text);
  ARRAY_PUSH(&self->list, (block_event){type, self->open, incomplete, start, self->text.count, 0});
}

void start_block(reply_events *self, block_type block, span name) {
  end_block(self);
  self->open = block;
  add_event(self, EVENT_START, name, false);
}

void add_delta(reply_events *self, span text) {
  if (!text.size) return;
  if (!self->list.count || self->list.items[self->list.count - 1].type != EVENT_DELTA) {
    add_event(self, EVENT_DELTA, SPAN(""), false);
  }
  append_span(&self->text, text);
  self->list.items[self->list.count - 1].text_end = self->text.count;
}

void end_block(reply_events *self) {
  if (self->open) add_event(self, EVENT_END, SPAN(""), false);
  self->open = BLOCK_NONE;
}

void end_incomplete_call(reply_events *self, span source) {
  add_event(self, EVENT_END, source, true);
  self->open = BLOCK_NONE;
}
