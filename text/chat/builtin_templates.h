// Jinja for the parts of a prompt that some checkpoints build in their own Python code, or leave to
// the caller, instead of in their chat template. The sources are in text/chat/templates.
#pragma once

#include <jansson.h>

#include "text/chat/reply_formats.h"

// The template for a checkpoint that has none. Empty unless the vocabulary is DeepSeek V3.2's.
span builtin_template(const tokenizer *vocabulary);

// Jinja to put before `template` in a chat with tools, or NULL. It has no line break, so errors
// keep the template's line numbers. Variables that it needs are added to `constants`.
const char *tool_prelude(span template, const tool_call_format *format, json_t *constants);

// Whether the template is that of Kimi K2.5 or later, which shows a tool's keys sorted, and its
// required properties before the others.
bool shows_tools_as_typescript(span template);

// Each reorders the members of every object in `tools`.
void sort_keys(json_t *tools);
void put_required_first(json_t *tools);
