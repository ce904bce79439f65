// Request metrics and the log of failures, for both gRPC and HTTP. Any thread may call these.
#pragma once

#include "rpc/message.h"
#include "rpc/origin.h"

typedef struct {
  const char *api;    // a literal, such as "grpc" or "chat"
  byte_string model;  // as the caller wrote it; it becomes a label only if it is served
  const call_origin *origin;
  double arrival;  // on `clock_seconds`
  status_code code;
  int http_status;  // 0 over gRPC
} request_record;

// Counts a request that has ended, and logs a failure, at a bounded rate for each code. The line
// has no status message, as those quote the caller's text.
void request_record_end(const request_record *ended);

// Only the names of served models become metric labels. Each addition needs a removal with the same
// pointer, which must stay valid until then.
void request_record_add_model(const char *name);
void request_record_remove_model(const char *name);
