// Loads a tokenizer.json, or else a GGUF file's keys that are written as JSON.
#pragma once

#include "text/files.h"
#include "text/language.h"

static inline status load_language(const char *json, size_t size_bytes, language **out) {
  if (!memmem(json, size_bytes, "tokenizer.ggml", strlen("tokenizer.ggml"))) {
    named_file file = {TOKENIZER_FILE, json, size_bytes};
    return language_load(&(named_files){&file, 1, 1}, out);
  }
  checkpoint source = {.gguf.file = "keys"};
  TRY(json_parse_object(json, size_bytes, &source.gguf.keys));
  named_files files = {0};
  status result = text_files_read(&source, &files);
  if (result.code == STATUS_OK) result = language_load(&files, out);
  text_files_deinit(&files);
  json_decref(source.gguf.keys);
  return result;
}
