// Verifies client certificates (mutual TLS) against the trusted CAs.
//
// TLS checks a certificate once, when its connection opens. This checks it for each call, so an
// open connection loses access once its CA is removed or its certificate expires. A chain that
// passes is cached for a minute. One thread at a time may use it.
#pragma once

#include "base/map.h"
#include "rpc/auth/pem.h"
#include "rpc/message.h"

// A zeroed one trusts nobody.
typedef struct {
  X509_STORE *trusted;
  // The issuers from chains that have passed. They are needed when a client resumes a TLS session,
  // which keeps only the client's own certificate.
  certificate_list *intermediates;
  map passed;  // by the chain's digest
  double emptied_at;
} client_authority;

void client_authority_set(client_authority *self, const certificate_list *trusted);
void client_authority_deinit(client_authority *self);

// The tenant of a PEM chain, leaf first: the leaf's common name. NULL if the chain is not trusted
// or that is no valid tenant name. The result is valid until the next call.
const char *client_authority_find(client_authority *self, byte_string chain);
