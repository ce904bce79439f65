// A gRPC server for a service of sheaf.v1.Inference and Cluster, with standard health and
// reflection, which need no key.
//
// A slow reader stalls only its own call. Call these from a thread other than the loop.
#pragma once

#include "rpc/auth/guard.h"
#include "rpc/call.h"

typedef struct server server;

typedef struct {
  const char *address;   // HOST:PORT; port 0 picks a free one
  double stall_seconds;  // a call ends when its peer takes this long to send or take a message
  guard *guard;          // must outlive the server; NULL: no keys and no TLS
  bool is_worker;        // accepts calls that a coordinator relays for other tenants
} server_options;

#define SERVER_STALL_SECONDS 60.0

// Serves at once, but reports itself unhealthy. A port in use is an error.
MUST_USE status server_create(const server_options *options, service *inference, server **out);

int server_port(const server *self);

// What the health service says.
void server_set_healthy(server *self, bool healthy);

// Turns unhealthy, refuses new calls, gives the running ones `drain_seconds`, and ends the rest.
void server_destroy(server *self, double drain_seconds);
