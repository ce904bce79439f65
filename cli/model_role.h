// `sheaf serve` and `sheaf worker`: a server with a model of its own.
#pragma once

#include "base/status.h"
#include "cli/settings.h"

// A worker knows only token ids, and takes a coordinator's calls.
MUST_USE status serve_model(const settings *asked, bool is_worker);
