// How each model family marks reasoning and tool calls in a reply. A row of these tables takes the
// place of one of vLLM's reasoning parsers or tool-call parsers.
//
// A format is a set of phrases in marked text (text/chat/marked_text.h), which both the reply
// parser and the grammars use. A phrase is NULL if the format does not need it. The format is
// detected by its `signs`: strings that must all occur in the chat template.
#pragma once

#include "text/tokenizer/tokenizer.h"

enum { FORMAT_SIGNS = 2, REASONING_PHRASES = 7, TOOL_CALL_PHRASES = 12 };

//     open REASONING close before_answer TEXT
typedef struct {
  const char *signs[FORMAT_SIGNS];
  union {
    struct {
      const char *open, *close, *before_answer;
      const char *short_open;  // what a model may write in place of `open`
      const char *header_start, *header_end, *part_end;  // with `has_headers`
    };
    const char *phrases[REASONING_PHRASES];
  };
  bool opens_after_text;  // `open` still counts after the answer has begun
  bool has_headers;       // gpt-oss's harmony format: a header starts each part of the reply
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
  bool is_json_object;  // CALL is a JSON object, whose members may come in any order
  bool is_bare;         // `open` is empty, and counts only at the start of the reply
  bool ends_reasoning;  // models may start a call without closing their reasoning
} tool_call_format;

// Each returns NULL if the template has no supported format. The result is a copy that marks only
// this vocabulary's control tokens. It is one allocation, released with `free`.
reasoning_format *find_reasoning_format(span template, const tokenizer *vocabulary);
tool_call_format *find_tool_call_format(span template, const tokenizer *vocabulary);
