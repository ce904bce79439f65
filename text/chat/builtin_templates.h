// What some checkpoints leave to their own Python code, or to the caller, and not to their chat
// template. Sheaf has it as Jinja, in text/chat/templates.
#pragma once

#include <jansson.h>

#include "text/chat/reply_formats.h"

// For a checkpoint that has no template. Empty unless the vocabulary is DeepSeek V3.2's.
span builtin_template(const tokenizer *vocabulary);

// Jinja that must go before `template` in a chat with tools, or NULL. It has no line break, so
// errors name the template's own lines. Any trusted text that it needs is added to `constants`.
const char *tool_prelude(span template, const tool_call_format *format, json_t *constants);

// Whether the template is that of Kimi K2.5 or later, which shows a tool's keys sorted, and its
// required properties before the others.
bool shows_tools_as_typescript(span template);

// Each reorders the members of every object in `tools`.
void sort_keys(json_t *tools);
void put_required_first(json_t *tools);
