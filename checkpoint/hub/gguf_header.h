// Tries a GGUF model from its headers alone, so that an unsupported one is not downloaded.
#pragma once

#include "checkpoint/hub/download.h"

// Runs `repo->check` on sparse files that have the parts' names, sizes and headers, and zeros for
// weights. Fails only with UNIMPLEMENTED: the download or the loader will report anything else.
MUST_USE status check_gguf_headers(const repository *repo, const char *commit,
                                   const remote_file *parts, size_t count, patience wait);
