#include "text/language.h"

#include <malloc.h>

#include "text/files.h"
#include "text/tokenizer/json_fields.h"

static span text_of(const named_files *files, const char *name) {
  const named_file *file = named_files_find(files, name);
  return file ? (span){file->bytes, file->size_bytes} : (span){0};
}

static int32_t find_end_token(const named_files *files, const tokenizer *vocabulary) {
  span text = text_of(files, SPECIAL_TOKENS_FILE);
  json_t *named;
  if (!text.size || json_parse_object(text.bytes, text.size, &named).code != STATUS_OK) return -1;
  int32_t id = tokenizer_find(vocabulary, text_field(named, "eos_token"));
  json_decref(named);
  return id;
}

status language_load(const named_files *files, language **out) {
  *out = NULL;
  bool is_converted = named_files_find(files, CONVERTED_TOKENIZER_FILE);
  if (!is_converted && !named_files_find(files, TOKENIZER_FILE)) return ok();
  span json = text_of(files, is_converted ? CONVERTED_TOKENIZER_FILE : TOKENIZER_FILE);
  tokenizer *vocabulary;
  TRY(with_context(tokenizer_from_json(json, text_of(files, TOKENIZER_OVERRIDES_FILE), &vocabulary),
                   "%s", is_converted ? "the tokenizer" : TOKENIZER_FILE));
  malloc_trim(0);  // The parsed JSON took ten times the file's size, in small blocks.
  *out = NEW(language);
  **out = (language){vocabulary, chat_style_create(files, vocabulary),
                     find_end_token(files, vocabulary)};
  return ok();
}

void language_destroy(language *self) {
  if (!self) return;
  chat_style_destroy(self->chat);
  tokenizer_destroy(self->vocabulary);
  free(self);
}
