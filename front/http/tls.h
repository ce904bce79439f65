// The guard's certificate, as OpenSSL takes it. For one thread at a time.
#pragma once

#include <openssl/ssl.h>

#include "rpc/auth/guard.h"

// Starts zeroed, and stays so without TLS.
typedef struct {
  tls_identity identity;
  SSL_CTX *context;  // a connection keeps the one that it began with
} tls_keys;

// After a failure the context that it had stays in force.
MUST_USE status tls_keys_update(tls_keys *self, guard *source);
void tls_keys_deinit(tls_keys *self);

// The client's certificates in PEM, its own first, for the guard to verify. It is empty if there
// are none or `session` is NULL. The caller frees it.
char *tls_client_chain(const SSL *session);
