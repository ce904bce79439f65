// Splits a reply, as it streams, into blocks of text, reasoning and tool calls.
//
// A marker counts only where the model's format allows it, and is text anywhere else. Text that may
// be the start of a marker is held back. So is white space, which is dropped if a marker comes next
// to it. A call starts once its tool's name has been read, and a call of an unknown tool is text.
// How the reply is cut into pieces changes only where deltas end. Time is linear in the text.
//
// A parser serves one thread at a time.
#pragma once

#include "text/chat/chat.h"
#include "text/chat/reply_events.h"

typedef struct reply_parser reply_parser;

// The characters allowed in a tool's name, which goes into grammars and replies unescaped.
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
  const reply_tool *tools;  // if there are none, nothing is parsed as a call
  size_t tool_count;
  bool one_call;       // nothing after the first whole call is read
  bool constrained;    // a grammar constrains the reply
  bool verbatim_text;  // it constrains the answer's text too, which is then passed on unchanged
} reply_options;

// Borrows the style and the tools. The parser appends its events to `out`.
reply_parser *reply_parser_create(const chat_style *style, const reply_options *options,
                                  reply_events *out);

// Accepts NULL.
void reply_parser_destroy(reply_parser *self);

// `text` must consist of whole UTF-8 characters.
void reply_parser_text(reply_parser *self, span text);

// Adds a control token. A special one is left out of the text, except within a call's strings.
void reply_parser_control(reply_parser *self, span name, bool is_special);

// Ends the open block. `is_cut` says that the reply was cut off, as by max_tokens, and not ended by
// the model.
void reply_parser_finish(reply_parser *self, bool is_cut);

bool reply_parser_in_reasoning(const reply_parser *self);

// Whether text is held back that may turn out to be a marker.
bool reply_parser_is_undecided(const reply_parser *self);

size_t reply_parser_whole_calls(const reply_parser *self);
