// A small file of keys or certificates that is replaced while the server runs. One thread at a
// time.
#pragma once

#include <sys/stat.h>

#include "base/status.h"

// Starts zeroed, but for its path.
typedef struct {
  const char *path;  // NULL: there is none, and `text` stays NULL
  char *text;        // without a byte-order mark
  struct stat read_as;
  double looked_at;
} secret_file;

MUST_USE status secret_file_read(secret_file *self);
void secret_file_deinit(secret_file *self);

// The API key in a file that has been read, which must hold nothing else. The caller frees it.
MUST_USE status secret_file_key(const secret_file *self, char **out);

// Reads the file again if it has changed, and says so. It looks at most once a second.
bool secret_file_refresh(secret_file *self);
