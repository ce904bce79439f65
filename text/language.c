#include "text/language.h"

#include "text/files.h"

status language_load(const named_files *files, language **out) {
  *out = NULL;
  const named_file *file = named_files_find(files, TOKENIZER_FILE);
  if (!file) return ok();
  tokenizer *vocabulary;
  TRY(with_context(tokenizer_from_json(file->bytes, file->size_bytes, &vocabulary),
                   TOKENIZER_FILE));
  *out = NEW(language);
  **out = (language){vocabulary, chat_style_create(files, vocabulary)};
  return ok();
}

void language_destroy(language *self) {
  if (!self) return;
  chat_style_destroy(self->chat);
  tokenizer_destroy(self->vocabulary);
  free(self);
}
