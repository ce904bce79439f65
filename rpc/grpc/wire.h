// What the gRPC server and client share: a completion queue that reports to a loop, and the
// conversions between Sheaf's types and gRPC's.
#pragma once

#include <grpc/grpc.h>

#include "base/loop.h"
#include "rpc/message.h"

// A coordinator's calls to a worker carry their origin in these.
#define TENANT_HEADER "sheaf-tenant"
#define MUX_HEADER "sheaf-feed"

typedef struct wire wire;

// The tag of an operation: when that ends, `succeeded` is set and `task` runs on the loop.
typedef struct {
  loop_task *task;
  void *context;
  bool succeeded;
  bool off_loop;  // the task runs at once, on the queue's own thread
} completion;

// Holds gRPC initialized until `wire_destroy`.
wire *wire_create(loop *owner);

// From a thread other than the loop. Waits for the operations in flight, and their tasks; no more
// may start.
void wire_destroy(wire *self);

grpc_completion_queue *wire_queue(const wire *self);

// Turns a completion into a gRPC tag. Every tag must come from this, for ThreadSanitizer's sake.
void *wire_tag(completion *done);

void wire_start(grpc_call *rpc, const grpc_op *operations, size_t count, completion *done);

static inline byte_string slice_bytes(grpc_slice *slice) {
  return (byte_string){.len = GRPC_SLICE_LENGTH(*slice), .data = GRPC_SLICE_START_PTR(*slice)};
}

grpc_byte_buffer *wire_pack(const message *value);

// Takes the buffer.
MUST_USE status wire_unpack(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                            message **out);

// To and from `call_options.deadline`.
double deadline_from_wire(gpr_timespec deadline);
gpr_timespec deadline_to_wire(double deadline);

#define INTEGER_ARG(name, number) \
  {.type = GRPC_ARG_INTEGER, .key = (name), .value.integer = (number)}

// Both sides ping a silent peer, and drop one that does not answer. A long prefill is silent.
#define KEEPALIVE_ARGS                                   \
  INTEGER_ARG(GRPC_ARG_KEEPALIVE_TIME_MS, 20000),        \
      INTEGER_ARG(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20000), \
      INTEGER_ARG(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0)
