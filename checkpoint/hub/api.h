// The two questions that Sheaf asks of the hub's API.
#pragma once

#include "base/json.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/hub/repository.h"

// With ASK_BRIEFLY, both make a single attempt with a short timeout.

// The commit that the revision stands for. The caller frees it.
MUST_USE status api_get_commit(const repository *repo, patience wait, char **out_commit);

// Adds a commit's files to the object `files`, in the form that the cache's trees have:
// name -> {"size", "blob_id"} and, for a large file, {"lfs_sha256", "lfs_size", "xet_hash"}.
MUST_USE status api_list_files(const repository *repo, const char *commit, patience wait,
                               json_t *files);
