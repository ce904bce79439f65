// Sorts a reply, as it streams, into content, reasoning and tool calls.
//
// Text that may begin a marker is held back, and so are newlines, which are dropped beside one. A
// call comes out once it is whole; one that is malformed, or names no tool, comes out as content.
// Time is linear in the text. A parser borrows its style and serves one thread at a time.
#pragma once

#include "text/chat/chat.h"

typedef struct reply_parser reply_parser;

typedef struct {
  char *name;
  char *arguments;  // a JSON object
} tool_call;

// What has become certain since the last `reply_parts_clear`. Starts zeroed.
typedef struct {
  byte_array content, reasoning;
  ARRAY(tool_call) calls;
} reply_parts;

void reply_parts_clear(reply_parts *parts);
void reply_parts_deinit(reply_parts *parts);

// Adds to `out` from now on. The prompt's end may have opened the reasoning.
reply_parser *reply_parser_create(const chat_style *style, const int32_t *prompt, size_t count,
                                  reply_parts *out);

// Accepts NULL.
void reply_parser_destroy(reply_parser *self);

// Before any text. Without a tool, no text is taken for a call.
void reply_parser_allow_tool(reply_parser *self, span name);

// `text` is whole characters.
void reply_parser_text(reply_parser *self, span text);
void reply_parser_control(reply_parser *self, span name);
void reply_parser_finish(reply_parser *self);
