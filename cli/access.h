// Builds from the settings what needs keys, certificates or the store's address: clients, the guard
// that authenticates callers, and the session keeper.
#pragma once

#include "cli/settings.h"
#include "rpc/auth/guard.h"
#include "rpc/grpc/client.h"
#include "session/keeper.h"

// `asked` must outlive each result.

client_options client_options_of(const settings *asked);

// A client of a server, which `client_destroy` ends.
MUST_USE status open_client(const settings *asked, loop *owner, const char *address, service **out);

MUST_USE status open_guard(const settings *asked, guard **out);
MUST_USE status open_keeper(const settings *asked, loop *owner, session_keeper **out);
