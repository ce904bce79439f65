// One gRPC call on the client: it sends the request, and reads replies as fast as the caller takes
// them. It frees itself, and lives on the loop but for the reads of a `read_eagerly` method.
#pragma once

#include "rpc/call.h"
#include "rpc/grpc/wire.h"

typedef struct {
  grpc_channel *channel;
  loop *loop;
  wire *wire;
  const char *authorization;  // optional: that header's value
  bool relays;                // names the call's tenant
  loop_task *on_gone;         // runs when nothing of the call is left
  void *context;
} client_call_options;

void client_call_start(const client_call_options *options, call *incoming);

// The `changed` of its service.
void client_call_changed(service *base, call *incoming);
