// Builds a sheaf.v1.Chat from a request. All the APIs use these helpers, so a history renders to
// the same prompt through any of them, and hits the same cached prefix.
#pragma once

#include "front/api/fields.h"
#include "rpc/inference.h"

typedef Sheaf__V1__Chat chat_request;
typedef Sheaf__V1__ChatMessage chat_message;

// ---- Messages

// `role` is copied.
chat_message *add_message(chat_request *chat, byte_string role);

// The last message if it has this role, or else a new one.
chat_message *continue_message(chat_request *chat, const char *role);

// Adds text to what is there, with `separator` between them.
void add_text(byte_string *text, const char *separator, byte_string more);

// Adds one part of a message's content, of any type that an API has for it. `to` is the last
// message of `chat`, and `separator` goes only between two texts.
void add_part(const chat_request *chat, chat_message *to, const char *separator, const fields *from,
              json_t *part);

// Adds a field that is a string or a list of parts.
void add_content(const chat_request *chat, chat_message *to, const char *separator,
                 const fields *from, const char *key);

// `arguments` is JSON in a string, or the JSON value itself.
Sheaf__V1__ToolCall *add_call(chat_message *to, const json_t *id, const json_t *name,
                              const json_t *arguments);

// ---- Tools

typedef struct {
  bool none;        // hides them all from the model
  json_t *allowed;  // NULL, or an object whose keys are the names of those that it is shown
} tool_filter;

// Reads a `tool_choice` that is a word, or absent.
void choose_tools(chat_request *chat, tool_filter *filter, const fields *body, const json_t *mode);

// The reply must call this tool. The model is still shown the others.
void require_tool(chat_request *chat, const fields *body, const json_t *name);

// `tool` has the form of Chat Completions.
void add_tool(chat_request *chat, const tool_filter *filter, const json_t *name,
              const json_t *tool);

// For a tool whose members are not nested under its type. `schema_key` names the member that has a
// function's parameters, and is NULL for a custom tool.
void add_flat_tool(chat_request *chat, const tool_filter *filter, json_t *name, const fields *tool,
                   const char *schema_key);

// ---- The template

// Reads `chat_template_kwargs`. `thinks` is NULL, or a default for its `enable_thinking`.
void read_template_arguments(chat_request *chat, const fields *body, json_t *thinks);
