// The part of the reply parser that reads tool calls, from the marker that opens one or a list of
// them until the reply is text again.
#pragma once

#include "text/chat/custom_input.h"
#include "text/chat/reply_parser.h"
#include "text/chat/tagged_reader.h"

typedef enum {
  CALL_NONE,       // not within a call or a list of them
  CALL_MEMBERS,    // between the members of a call that is a JSON object
  CALL_IGNORED,    // in the value of such a member that says nothing, such as "type"
  CALL_ARGUMENTS,  // in its arguments
  CALL_MALFORMED,  // in arguments that no longer parse
  CALL_CLOSING,    // before the marker that ends it
  CALL_LISTED,     // after a call, where another may follow
} call_state;

typedef struct {
  const tool_call_format *format;
  const reply_options *options;
  reply_events *out;
  call_state state;
  bool in_json_list;
  bool has_started;  // a block, since the marker that opened the call or list
  size_t whole_calls;

  // Of the call in hand.
  const reply_tool *tool;  // NULL until its name has come
  bool has_arguments;
  bool is_quoted;        // the arguments are JSON within a JSON string
  byte_array arguments;  // read, and not yet sent
  byte_array source;     // all that the model wrote for it
  json_reader json;
  tagged_reader tagged;
  custom_input custom;
} call_parser;

// `format` may be NULL. It borrows all three.
void call_parser_init(call_parser *self, const tool_call_format *format,
                      const reply_options *options, reply_events *out);
void call_parser_deinit(call_parser *self);

// The tool whose name is at the cursor. Any other name is NO_MATCH.
const reply_tool *expect_tool(const call_parser *self, reply_cursor *look);

typedef enum { IN_REASONING, AT_START_OF_TEXT, IN_TEXT } call_place;

// Starts a call if one is opened at the cursor.
match_result call_parser_open(call_parser *self, reply_cursor *cursor, call_place place);

// Starts a call whose arguments are at the cursor.
void call_parser_start(call_parser *self, const reply_tool *tool);

// Reads until it needs more text or `state` is CALL_NONE, as it is after the last text. Returns
// what looked like a call and was none, which lasts until the next use. `is_cut` says that the
// model did not choose to end there.
span call_parser_read(call_parser *self, reply_cursor *cursor, bool is_cut);
