// gRPC clients, each of which is a `service` (rpc/call.h) that forwards its calls to a server.
//
// A client connects at its first call, and again after a loss; a call that finds no server ends
// with UNAVAILABLE.
#pragma once

#include "rpc/call.h"

// Paths, which must outlive the client. Each may be NULL.
typedef struct {
  const char *authority;  // of the server's certificate; without it there is no TLS
  const char *certificate, *private_key;
  const char *api_key;  // a file that holds only the key
} client_options;

// ---- One server. From a thread other than the loop. `address` is HOST:PORT.

MUST_USE status client_connect(loop *owner, const char *address, const client_options *options,
                               service **out);

// Once its callers have seen every call end.
void client_destroy(service *base);

// ---- A coordinator's clients of its workers
//
// A dialer's clients share one thread and one set of credentials, and send each call's tenant in a
// header. A changed key file applies from the next call, and changed certificates from the next
// client.

typedef struct dialer dialer;

// From a thread other than the loop; destroy it after its clients are closed.
MUST_USE status dialer_create(loop *owner, const client_options *options, dialer **out);
void dialer_destroy(dialer *self);

// On the loop. The server's certificate must be for `host_name`.
service *dialer_open(dialer *self, const char *address, const char *host_name);

// On the loop. Calls that have started go on.
void dialer_close(service *base);
