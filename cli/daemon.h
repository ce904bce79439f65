// The life of a server process: its ports, its start, its health, and the drain.
//
// The ports answer from before the start, as not ready. SIGTERM or SIGINT starts the drain; during
// the start or the drain, it ends the process at once. A failed device ends it with an error.
#pragma once

#include "cli/role.h"

MUST_USE status daemon_run(const settings *asked, role *behind);
