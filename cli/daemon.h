// The life of a server process: its ports, the load, and the drain.
//
// Both ports answer from before the load, as not ready. SIGTERM or SIGINT starts the drain; during
// the load or the drain, it ends the process at once. A failed device ends it with an error.
#pragma once

#include "base/status.h"
#include "cli/settings.h"

// Without `text`, the server knows only token ids.
MUST_USE status daemon_run(const settings *asked, bool text);
