// Finds a model on disk, downloading it from the Hugging Face hub if need be.
//
// Downloads go to the cache that `huggingface_hub` uses, in its layout and under its locks, so
// either program reuses the other's files and several processes may fetch one model at once.
// Settings come from the same HF_* environment variables. Progress goes to standard error.
// A model that is whole in the cache is used, with a warning, if the hub does not answer or
// a newer revision cannot be downloaded.
#pragma once

#include "base/status.h"

// Opens a model as the caller will, but with zeros for its weights. UNIMPLEMENTED refuses it, and
// any other failure means that more of its header is needed.
typedef status model_check(const char *path);

// `model` is a folder or file that exists, whose path is returned as it is, or ID[@REVISION],
// which gives the folder of that snapshot. A repository of GGUF files gives one of them, which
// ID[@REVISION]:FILE chooses, and which must pass `check` before it is downloaded. The caller frees
// the path.
MUST_USE status hub_resolve(const char *model, model_check *check, char **out_path);
