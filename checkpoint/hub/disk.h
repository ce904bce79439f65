// File operations for a cache that other processes use at the same time. Any thread may call them.
#pragma once

#include <stddef.h>

#include "base/json.h"
#include "base/status.h"

// Follows symbolic links.
bool path_exists(const char *path);

// Creates the folders above `path`.
MUST_USE status make_parents(const char *path);

// Replaces a file in one step, so that no reader sees a part of it.
MUST_USE status replace_file(const char *path, const char *text);

// Waits for an exclusive lock on a file, which lasts until the descriptor is closed.
MUST_USE status lock_file(const char *path, int *out_descriptor);

MUST_USE status read_json_file(const char *path, json_t **out);
