// Which files to take from a repository of GGUF files, which usually holds many quantizations.
#pragma once

#include "base/json.h"

// `files` and `names` are objects keyed by file name. Adds to `names`, in order, the parts of the
// one model that `wanted` means: a file's name, or its last words such as "q4_k_m", or NULL for
// any. If there is not exactly one, the failure lists them.
MUST_USE status choose_gguf(json_t *files, const char *wanted, json_t *names);

// Adds the name of the vision tower's file, if `gguf_choose_tower` finds one.
void choose_gguf_tower(json_t *files, json_t *names);

bool has_gguf(json_t *files);
