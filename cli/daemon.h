// The life of a server process: its ports, its start, its health, and the drain.
//
// The ports open before the model loads, and report that they are not ready. SIGTERM or SIGINT
// starts the drain, or ends the process at once if it is still starting or already draining. A
// failed device ends it with an error.
#pragma once

#include "cli/role.h"

MUST_USE status daemon_run(const settings *asked, role *behind);
