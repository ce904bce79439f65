// The guard's certificate and authority, as GnuTLS takes them. For one thread at a time.
#pragma once

#include <gnutls/gnutls.h>

#include "rpc/auth/guard.h"

// Shared by the connections that began while it was the latest.
typedef struct tls_credentials tls_credentials;

// Starts zeroed, and stays so without TLS.
typedef struct {
  tls_identity identity;
  tls_credentials *latest;
} tls_keys;

// After a failure the credentials that it had stay in force.
MUST_USE status tls_keys_update(tls_keys *self, guard *source);
void tls_keys_deinit(tls_keys *self);

// Gives a new connection the latest credentials, which it must release when it ends.
tls_credentials *tls_attach(const tls_keys *self, gnutls_session_t session);

// Accepts NULL.
void tls_release(tls_credentials *self);

// The name in the client's certificate, if the authority vouches for it. It points into `room`.
byte_string tls_client_name(gnutls_session_t session, char room[static 256]);
