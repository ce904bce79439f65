// A service whose calls go to a gRPC server.
//
// It connects at the first call, and again after a loss; a call that finds no server ends with
// UNAVAILABLE. Create and destroy it from a thread other than the loop.
#pragma once

#include "rpc/call.h"

// `address` is HOST:PORT.
service *client_create(loop *owner, const char *address);

// Once its callers have seen every call end.
void client_destroy(service *base);
