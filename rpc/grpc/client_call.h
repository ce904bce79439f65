// One gRPC call on the client: it sends the request, and reads replies as fast as the caller takes
// them. It frees itself. It runs on the loop, except that a `read_eagerly` method's replies are
// read on the completion queue's thread.
#pragma once

#include "rpc/call.h"
#include "rpc/grpc/wire.h"

typedef struct {
  grpc_channel *channel;
  loop *loop;
  wire *wire;
  const char *authorization;  // optional: that header's value
  bool relays;                // sends the call's tenant in a header, as a coordinator does
  loop_task *on_gone;         // runs when nothing of the call is left
  void *context;
} client_call_options;

void client_call_start(const client_call_options *options, call *incoming);

// The `changed` of its service.
void client_call_changed(service *base, call *incoming);
