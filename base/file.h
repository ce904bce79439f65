// A whole file, mapped into memory for reading. Any thread may read its bytes.
//
// The file must not shrink while it is mapped. Deleting it, or renaming another over it, is safe.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

typedef struct {
  char *path;
  const uint8_t *bytes;  // never NULL while mapped, and not ended by a NUL
  size_t size_bytes;
} mapped_file;

// Follows symbolic links, and refuses all but a regular file. A missing one is NOT_FOUND.
MUST_USE status file_map(const char *path, mapped_file *out);

// Accepts a zeroed file.
void file_unmap(mapped_file *file);
