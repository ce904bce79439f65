// A model's tokenizer and chat style. It is immutable, so threads may share it.
#pragma once

#include "base/named_file.h"
#include "text/chat/chat.h"

typedef struct {
  tokenizer *vocabulary;
  chat_style *chat;
  int32_t end_token;  // the tokenizer's "eos_token", or -1
} language;

// From the files of text/files.h, which may be released afterwards. `*out` is NULL if they hold no
// tokenizer.
MUST_USE status language_load(const named_files *files, language **out);

// Accepts NULL.
void language_destroy(language *self);
