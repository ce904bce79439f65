// A model repository at some revision, and the rules for names that become paths in the cache:
//
//   models--OWNER--NAME/refs/REVISION          holds a commit's hash
//                       trees/COMMIT.json      lists that commit's files
//                       snapshots/COMMIT/FILE  links to a blob
//                       blobs/HASH             holds a file; HASH.incomplete while it downloads
//   .locks/models--OWNER--NAME/HASH.lock       is locked by whoever writes that blob
#pragma once

#include <stddef.h>

#include "base/status.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/settings.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef struct {
  const hub_settings *settings;
  model_check *check;
  char *id;
  char *revision;
  char *file;  // which GGUF file; NULL if none was named
  char *folder;
  char *lock_folder;
} repository;

// Parses ID[@REVISION][:FILE], and returns false if `model` is no such thing. Either way the result
// needs `repository_deinit`.
bool repository_init(repository *repo, const hub_settings *settings, const char *model,
                     model_check *check);
void repository_deinit(repository *repo);

// Whether a name is a relative path that stays inside its folder and has no control character.
bool is_safe_name(const char *name);

// Accepts NULL.
bool is_hash(const char *text, size_t digits);

// The commit that the revision stood for when it was last downloaded, or NULL. The caller frees it.
char *repository_cached_commit(const repository *repo);
MUST_USE status repository_save_commit(const repository *repo, const char *commit);
