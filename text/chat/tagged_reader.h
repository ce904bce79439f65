// Reads a call's arguments in an XML-like format, such as <parameter=KEY>VALUE</parameter>, as the
// reply streams, and writes them as a JSON object.
//
// Strings have no quotes there, so the tool's signature decides whether 3 is a string or a number:
// a value is a string unless it parses as another type that the parameter allows. A value's closing
// tag counts only if another parameter or the end of the call follows it.
#pragma once

#include "text/chat/json_reader.h"
#include "text/chat/reply_formats.h"
#include "text/chat/tool_signature.h"

typedef enum {
  TAGGED_KEY,
  TAGGED_UNDECIDED,  // in a value whose type is not known yet
  TAGGED_STRING,
  TAGGED_JSON,
  TAGGED_AFTER_JSON,
} tagged_state;

// Starts zeroed, except for `format` and `constrained`.
typedef struct {
  const tool_call_format *format;
  bool constrained;  // a grammar constrains the reply
  json_reader json;
  json_t *signature, *seen_keys;
  tagged_state state;
  value_types types;  // that the value may have
  byte_array held;    // the value, while it is undecided
} tagged_reader;

// Before each call.
void tagged_reader_start(tagged_reader *self, span signature);
void tagged_reader_deinit(tagged_reader *self);

// Stops before the format's `after_arguments`. The result is as for `read_json`. `may_end` says
// that the model itself ended its reply here, so the closing tags may be missing.
match_result read_tagged(tagged_reader *self, reply_cursor *cursor, bool may_end, byte_array *out);
