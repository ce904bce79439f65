// The HTTP port: connections, TLS and limits. Its routes (front/api) parse and answer the requests.
//
// Sockets are handled on the service's loop. Call these from another thread.
#pragma once

#include "front/http/exchange.h"
#include "rpc/auth/guard.h"

typedef struct http_server http_server;

typedef struct {
  const char *address;   // HOST:PORT; port 0 picks a free one
  double stall_seconds;  // a connection ends when its peer is silent, or takes nothing, this long
  guard *guard;
  const char *allowed_hosts, *allowed_origins;  // as in front/http/origins.h
  const http_route *routes;  // the last has no path, and only writes the errors of unknown paths
} http_options;

// Serves at once, and reports itself unhealthy. A port in use is an error.
MUST_USE status http_server_create(const http_options *options, service *inference,
                                   http_server **out);

int http_server_port(const http_server *self);

// The rest accept NULL.

// What /health says.
void http_server_set_healthy(http_server *self, bool healthy);

// Refuses new requests, and gives the running ones `drain_seconds` from now.
void http_server_drain(http_server *self, double drain_seconds);

// Waits for the drain, and ends the requests that are left.
void http_server_destroy(http_server *self);
