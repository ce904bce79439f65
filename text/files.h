// All that a checkpoint says about text, as a few files that are the same whatever its container.
//
// A worker hands them to a coordinator, which then needs no checkpoint. Each may be missing.
#pragma once

#include "base/named_file.h"
#include "checkpoint/checkpoint.h"

#define TOKENIZER_FILE "tokenizer.json"
// In its place, for a folder that has only older files. It is no part of a session's id, which for
// such a folder has always stood for the model's name alone.
#define CONVERTED_TOKENIZER_FILE "converted_tokenizer.json"
#define TOKENIZER_OVERRIDES_FILE "tokenizer_overrides.json"  // see tokenizer/overrides.h
#define SPECIAL_TOKENS_FILE "special_tokens.json"            // {"bos_token": "<s>", ...}
#define CHAT_TEMPLATE_FILE "chat_template.jinja"
#define TOOL_TEMPLATE_FILE "tool_use.jinja"  // for chats that have tools

// `out` starts zeroed, and needs `text_files_deinit` even after a failure.
MUST_USE status text_files_read(const checkpoint *source, named_files *out);

// Replaces the templates by the one in a file.
MUST_USE status text_files_use_template(named_files *files, const char *path);

void text_files_deinit(named_files *files);
