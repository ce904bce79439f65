// A gRPC server on a free loopback port, and a client of it.
#pragma once

#include "base/memory.h"
#include "rpc/grpc/client.h"
#include "rpc/grpc/server.h"
#include "tests/support/check.h"

// With no TLS and no key.
static inline service *connect_plainly(loop *owner, const char *address) {
  service *client = NULL;
  assert_ok(client_connect(owner, address, &(client_options){0}, &client));
  return client;
}

static inline service *loopback_open(service *callee, double stall_seconds, loop *client_loop,
                                     server **out) {
  server_options options = {
      .address = "127.0.0.1:0", .stall_seconds = stall_seconds, .is_worker = true};
  assert_ok(server_create(&options, callee, out));
  server_set_healthy(*out, true);
  char *address = format_string("127.0.0.1:%d", server_port(*out));
  service *client = connect_plainly(client_loop, address);
  free(address);
  return client;
}
