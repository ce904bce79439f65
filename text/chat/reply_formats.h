// The reasoning formats and tool-call formats of model families: how each sets those parts apart in
// a reply.
//
// A format is recognized by signs in the chat template. It is a set of phrases in marked text
// (text/chat/marked_text.h), which the reply parser reads and grammars write. Of a phrase that is
// NULL the format has no need.
#pragma once

#include "text/tokenizer/tokenizer.h"

enum { FORMAT_SIGNS = 2, REASONING_PHRASES = 7, TOOL_CALL_PHRASES = 12 };

//     open REASONING close before_answer TEXT
typedef struct {
  const char *signs[FORMAT_SIGNS];  // the template holds each
  union {
    struct {
      const char *open, *close, *before_answer;
      const char *short_open;  // what a model may write in place of `open`
      const char *header_start, *header_end, *part_end;  // with `has_headers`
    };
    const char *phrases[REASONING_PHRASES];
  };
  bool opens_after_text;  // elsewhere, `open` is text once the answer has begun
  bool has_headers;       // harmony: a header starts the reply, and each of its parts
} reasoning_format;

typedef enum {
  ARGUMENTS_JSON,
  ARGUMENTS_GEMMA,   // JSON with bare keys, and unescaped strings between two GEMMA_QUOTE
  ARGUMENTS_TAGGED,  // (before_key KEY after_key VALUE after_value)*, with bare strings
} argument_syntax;

// What a template needs the ids of earlier calls to look like.
typedef enum { CALL_IDS_ANY, CALL_IDS_NINE_CHARACTERS, CALL_IDS_NAME_AND_NUMBER } call_id_form;

//     open CALL (between CALL)* close
//     CALL = before_name NAME after_name ARGUMENTS after_arguments
typedef struct {
  const char *signs[FORMAT_SIGNS];
  union {
    struct {
      const char *open, *before_name, *after_name, *after_arguments, *close;
      const char *between;  // NULL where a reply holds one call at most
      // What a model may write in place of `open`, and of `between`.
      const char *other_open, *other_between;
      const char *before_key, *after_key, *after_value;
      // If set, `after_key` comes before a string, and this before any other value.
      const char *after_json_key;
    };
    const char *phrases[TOOL_CALL_PHRASES];
  };
  argument_syntax syntax;
  call_id_form ids;     // with CALL_IDS_NAME_AND_NUMBER, a colon and a number follow NAME
  bool is_json_object;  // a whole CALL is one, whose members may come in any order
  bool is_bare;         // `open` is empty, and counts only at the start of the reply
  bool ends_reasoning;  // models may start a call without closing their reasoning
} tool_call_format;

// Each returns NULL if the template shows no format that is known. In the result, only names that
// are control tokens of this vocabulary are marked. It is one allocation, released with `free`.
reasoning_format *find_reasoning_format(span template, const tokenizer *vocabulary);
tool_call_format *find_tool_call_format(span template, const tokenizer *vocabulary);
