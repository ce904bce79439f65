// Downloads files into a snapshot, several at once.
//
// A blob gets its name only once its size and hash are right. Until then its bytes are in
// HASH.incomplete, from which a later attempt, or a later run, goes on.
#pragma once

#include <stdint.h>

#include "checkpoint/hub/http.h"
#include "checkpoint/hub/repository.h"

// The caller has checked that the name and the hash are safe in a path.
typedef struct {
  const char *name;
  const char *hash;  // SHA-256 of the bytes, or git's SHA-1 of the blob
  int64_t size_bytes;
} remote_file;

MUST_USE status download_files(const repository *repo, const char *commit, const remote_file *files,
                               size_t count, patience wait);

// The caller frees it.
char *download_url(const repository *repo, const char *commit, const char *name);
