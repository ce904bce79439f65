// Adapts a guard (rpc/auth/guard.h) to gRPC: TLS credentials for the port, and each call's origin.
#pragma once

#include <grpc/credentials.h>
#include <pthread.h>

#include "rpc/auth/guard.h"

typedef struct {
  guard *rules;
  guard *open;  // stands in where the server was given none
  bool is_worker;
  pthread_mutex_t lock;  // guards `offered`
  tls_identity offered;  // gRPC's threads renew it before a handshake
} server_guard;

void server_guard_init(server_guard *self, guard *given, bool is_worker);
void server_guard_deinit(server_guard *self);

// The caller releases them. They refer to `self`.
grpc_server_credentials *server_guard_credentials(server_guard *self);

MUST_USE status server_guard_identify(const server_guard *self, grpc_call *rpc,
                                      const grpc_metadata_array *headers, call_origin *out);

MUST_USE status server_guard_check_coordinator(const server_guard *self, const call_origin *origin);
