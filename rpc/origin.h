// Who made a call, and its tracing ids. A plain value, which inner calls inherit.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { NAME_LIMIT_BYTES = 64, TRACEPARENT_BYTES = 55 };

typedef struct {
  char tenant[NAME_LIMIT_BYTES + 1];        // empty where no key or certificate is asked for
  char request_id[NAME_LIMIT_BYTES + 1];    // the caller's own, or a random one; printable ASCII
  char traceparent[TRACEPARENT_BYTES + 1];  // W3C Trace Context, or empty
  bool relayed;                             // by a coordinator, which keeps the session itself
  bool is_local;  // made in this process, so its images' digests and sizes can be trusted
  // The coordinator's Watch call that carries the replies, and this call's tag on it
  // (worker/multiplexer.h). With a `mux_id` of 0, replies come on the call itself.
  uint64_t mux_id, tag;
} call_origin;

// Header names, for gRPC and HTTP alike.
#define REQUEST_ID_HEADER "x-request-id"
#define TRACE_HEADER "traceparent"
#define RETRY_HEADER "retry-after"

// The value of RETRY_HEADER, which comes with every RESOURCE_EXHAUSTED.
#define RETRY_SECONDS "1"
