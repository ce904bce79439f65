// A model's small files, such as its tokenizer and chat templates, as bytes under a name.
//
// A worker sends the list to its coordinator, which has no checkpoint. The transfer treats them as
// opaque, so a new file needs only a writer and a reader. The files named "tokenizer.*" define what
// each token id means: a session moves only between models in which those are equal.
#pragma once

#include <string.h>

#include "base/memory.h"

typedef struct {
  const char *name;  // such as "tokenizer.json"
  const char *bytes;
  size_t size_bytes;
} named_file;

// Borrows its names and bytes.
typedef ARRAY(named_file) named_files;

// The file, or NULL.
static inline const named_file *named_files_find(const named_files *files, const char *name) {
  for (size_t i = 0; i < files->count; i++) {
    if (strcmp(files->items[i].name, name) == 0) return &files->items[i];
  }
  return NULL;
}
