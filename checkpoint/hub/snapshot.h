// One commit's folder in the cache, and which of the commit's files Sheaf needs in it.
#pragma once

#include "base/json.h"
#include "checkpoint/hub/api.h"
#include "checkpoint/hub/repository.h"

typedef struct {
  const repository *repo;
  char *commit;
  char *folder;
  patience wait;
  json_t *files;  // as from `api_list_files`; NULL if neither the cache nor the hub has given it
} snapshot;

// Reads the cached list of files, if there is one. Takes ownership of `commit`.
void snapshot_init(snapshot *self, const repository *repo, char *commit);

// Accepts a zeroed snapshot.
void snapshot_deinit(snapshot *self);

// Succeeds if no needed file is missing. Uses no network.
MUST_USE status snapshot_check(const snapshot *self);

// Of a snapshot that passed the check: logs an optional file that the cache lacks.
void snapshot_warn_of_gaps(const snapshot *self);

// Gets the list of files from the hub, unless it is known.
MUST_USE status snapshot_list(snapshot *self);

// Downloads the needed files that are missing. The list must be known.
MUST_USE status snapshot_download(const snapshot *self);

// Of a snapshot that is whole: its folder, or its GGUF file. The caller frees it.
char *snapshot_model_path(const snapshot *self);
