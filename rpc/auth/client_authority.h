// The authorities that vouch for clients' certificates.
//
// TLS checks a certificate once, when its connection opens. This checks it for each call, so that a
// connection is worth nothing once its authority is removed or its certificate has expired. A chain
// that passes is remembered for a minute. One thread at a time.
#pragma once

#include "base/map.h"
#include "rpc/auth/pem.h"
#include "rpc/message.h"

// A zeroed one trusts nobody.
typedef struct {
  X509_STORE *trusted;
  // Those that have led to a trusted one. A client that resumes a TLS session sends none, and only
  // its own certificate is kept with the session.
  certificate_list *intermediates;
  map passed;  // by the chain's digest
  double emptied_at;
} client_authority;

void client_authority_set(client_authority *self, const certificate_list *trusted);
void client_authority_deinit(client_authority *self);

// The common name of a PEM chain, leaf first, if it is vouched for and the name is a tenant's.
// Otherwise NULL. It is valid until the next call.
const char *client_authority_find(client_authority *self, byte_string chain);
