// A checkpoint's tokenizer and chat templates, as a few in-memory files that are the same for a
// folder and for a GGUF file.
//
// A worker sends them to its coordinator, which then needs no checkpoint. Any may be missing.
#pragma once

#include "base/named_file.h"
#include "checkpoint/checkpoint.h"

#define TOKENIZER_FILE "tokenizer.json"
// Replaces tokenizer.json for a folder that has only older files, such as tokenizer.model. Its name
// must not start with "tokenizer.": session ids hash such files (`tokenizer_id_of`), and the ids of
// these folders' stored sessions hash only the model's name.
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
