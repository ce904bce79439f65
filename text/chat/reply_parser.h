// Sorts a reply, as it streams, into blocks of text, reasoning and tool calls.
//
// A marker counts only where the model's format allows it, and anywhere else is text. What may
// begin one is held back, and so is white space, which is dropped beside one. A call starts once
// its tool's name has come; what names no tool is text. The events are the same however the reply
// is cut up, but for where deltas end. Time is linear in the text.
//
// A parser serves one thread at a time.
#pragma once

#include "text/chat/chat.h"
#include "text/chat/reply_events.h"

typedef struct reply_parser reply_parser;

// A name goes into grammars and replies as it is.
#define TOOL_NAME_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
enum { TOOL_NAME_LIMIT_BYTES = 128, TOOL_LIMIT = 1024 };

typedef struct {
  span name;
  span signature;  // text/chat/tool_signature.h
} reply_tool;

typedef struct {
  const int32_t *prompt;  // its end may have opened the reasoning
  size_t prompt_count;
  block_type continues;     // the block that the prompt ends within, if the reply continues one
  const reply_tool *tools;  // without one, no text is taken for a call
  size_t tool_count;
  bool one_call;       // nothing after the first whole call is read
  bool constrained;    // a grammar writes the reply
  bool verbatim_text;  // it writes the text too, so all of that is kept as it is
} reply_options;

// It borrows the style and the tools, and adds to `out` from now on.
reply_parser *reply_parser_create(const chat_style *style, const reply_options *options,
                                  reply_events *out);

// Accepts NULL.
void reply_parser_destroy(reply_parser *self);

// `text` is whole characters.
void reply_parser_text(reply_parser *self, span text);

// A special token is no text, except within a call's strings.
void reply_parser_control(reply_parser *self, span name, bool is_special);

// Ends the open block. `is_cut` says that the model did not choose to end there.
void reply_parser_finish(reply_parser *self, bool is_cut);

bool reply_parser_in_reasoning(const reply_parser *self);

// Whether text is held back that may turn out to be a marker.
bool reply_parser_is_undecided(const reply_parser *self);

size_t reply_parser_whole_calls(const reply_parser *self);
