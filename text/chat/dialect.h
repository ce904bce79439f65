// The ways in which model families set reasoning and tool calls apart in a reply.
//
// A dialect is known by a sign in the chat template. Its turns tell the parser where each part
// starts, and its phrases, in marked text, tell a grammar how to write one.
#pragma once

#include <jansson.h>

#include "text/span.h"

typedef enum {
  PART_CONTENT,
  PART_REASONING,
  PART_LABEL,   // reasoning, before which a label may stand
  PART_HEADER,  // says which part comes next
  PART_CALL,
} reply_part;

// In part `from`, the marker leads to part `to`, or out of a header to the part that it names.
typedef struct {
  reply_part from;
  const char *marker;
  reply_part to;
} reply_turn;

enum { DIALECT_TURNS = 5 };

typedef struct {
  const char *sign;
  reply_turn turns[DIALECT_TURNS];
  const char *open, *close, *before_answer;
  bool has_headers;  // and a reply starts with one
} reasoning_dialect;

typedef struct {
  const char *sign;
  reply_turn turns[DIALECT_TURNS];
  // A list of {"name", "arguments"}, or NULL if the text is malformed. NULL: the form is refused.
  json_t *(*read)(span header, span text);
  const char *open, *before_name, *after_name, *after_arguments;
  const char *between, *close;  // `between` is NULL where a reply holds one call at most
  const char *schema_style;     // xgrammar's name for how the arguments are written
  bool is_bare;                 // a reply that starts with "{" is a call
} call_dialect;

const reasoning_dialect *find_reasoning_dialect(span template);
const call_dialect *find_call_dialect(span template);
