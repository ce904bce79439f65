// The part of the reply parser that reads tool calls. It takes over at the marker that opens a call
// or a list of calls, and hands back when the reply is ordinary text again.
#pragma once

#include "text/chat/custom_input.h"
#include "text/chat/reply_parser.h"
#include "text/chat/tagged_reader.h"

typedef enum {
  CALL_NONE,       // not within a call or a list of them
  CALL_MEMBERS,    // between the members of a call that is a JSON object
  CALL_IGNORED,    // in the value of a member that is skipped, such as "type"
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
  bool has_started;  // a call's block has started since the opening marker
  size_t whole_calls;

  // The current call.
  const reply_tool *tool;  // NULL until its name has come
  bool has_arguments;
  bool is_quoted;        // the arguments are JSON within a JSON string
  byte_array arguments;  // read, and not yet sent
  byte_array source;     // all that the model wrote for it
  json_reader json;
  tagged_reader tagged;
  custom_input custom;
} call_parser;

// `format` may be NULL. The parser borrows `format`, `options` and `out`.
void call_parser_init(call_parser *self, const tool_call_format *format,
                      const reply_options *options, reply_events *out);
void call_parser_deinit(call_parser *self);

// Reads a tool's name at `look`. Returns NULL unless it matches one of the request's tools.
const reply_tool *expect_tool(const call_parser *self, reply_cursor *look);

typedef enum { IN_REASONING, AT_START_OF_TEXT, IN_TEXT } call_place;

// Starts a call if its opening marker is at the cursor.
match_result call_parser_open(call_parser *self, reply_cursor *cursor, call_place place);

// Starts a call whose arguments are at the cursor.
void call_parser_start(call_parser *self, const reply_tool *tool);

// Reads until it needs more text or `state` becomes CALL_NONE, which it always does at the end of
// the reply. If what looked like a call turned out not to be one, returns that text, valid until
// the parser is next used. `is_cut` is as for `reply_parser_finish`.
span call_parser_read(call_parser *self, reply_cursor *cursor, bool is_cut);
