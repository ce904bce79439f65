// A server's authentication: its API keys, its TLS certificate, and the CAs of client certificates.
//
// The gRPC and HTTP ports share one guard, and any thread may use it. A file that changes is read
// again within a second. A removed key or CA then stops working, even on open connections. If the
// server's own new certificate is unusable, the old one stays in force.
#pragma once

#include <stdint.h>

#include "base/status.h"
#include "rpc/message.h"
#include "rpc/origin.h"

typedef struct guard guard;

// Paths, which must outlive the guard. Each may be NULL.
typedef struct {
  const char *api_keys;  // lines of "TENANT KEY"
  const char *certificate, *private_key;
  const char *client_authority;
  bool no_auth;  // lets anyone call, on any address
} guard_options;

MUST_USE status guard_create(const guard_options *options, guard **out);

// Accepts NULL.
void guard_destroy(guard *self);

// Whether callers need a key or a certificate.
bool guard_asks_for_proof(const guard *self);

// Refuses to listen where other hosts can connect, unless callers authenticate or `no_auth` is set.
MUST_USE status guard_check_address(const guard *self, const char *address);

// A call's credentials and tracing headers. Each may be empty.
typedef struct {
  byte_string authorization;  // "Bearer KEY"
  byte_string client_chain;   // the PEM certificates that the client sent in TLS, its own first
  byte_string request_id, traceparent;
} call_proof;

// Finds the tenant, from the key or else the certificate, or fails with UNAUTHENTICATED. The
// request id and the traceparent are set either way.
MUST_USE status guard_identify(guard *self, const call_proof *proof, call_origin *out);

// Whether this caller may use the Cluster service and speak for other tenants.
bool guard_is_coordinator(const guard *self, const call_origin *origin);

// PEM texts.
typedef struct {
  uint64_t version;  // 0 in a zeroed one
  char *certificate, *private_key;
  char *client_authority;   // NULL: clients are not asked for certificates
  bool client_is_required;  // there are no keys, so a client without a certificate may be dropped
} tls_identity;

// Brings a copy up to date, and returns whether it changed. Without TLS it stays zeroed.
bool guard_update_tls(guard *self, tls_identity *copy);
void tls_identity_deinit(tls_identity *self);
