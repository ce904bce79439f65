// Finds a model on disk, downloading it from the Hugging Face hub if need be.
//
// Downloads go to the cache that `huggingface_hub` uses, in its layout and under its locks, so
// either program reuses the other's files and several processes may fetch one model at once.
// Settings come from the same HF_* environment variables. Progress goes to standard error.
// A model that is whole in the cache is used, with a warning, if the hub does not answer.
#pragma once

#include "base/status.h"

// `model` is a folder or file that exists, whose path is returned as it is, or ID[@REVISION],
// which gives the folder of that snapshot. A repository of GGUF files gives one of them, which
// ID[@REVISION]:FILE chooses. The caller frees the path.
MUST_USE status hub_resolve(const char *model, char **out_path);
