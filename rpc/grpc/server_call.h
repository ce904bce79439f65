// One gRPC call on the server: it reads the request, calls a service, and writes what comes back.
//
// It lives on the loop and frees itself. Back-pressure comes from pausing the inner call while a
// write is in flight.
#pragma once

#include "rpc/call.h"
#include "rpc/grpc/uploads.h"
#include "rpc/grpc/wire.h"
#include "rpc/quota.h"

// What the tenants of a server share.
typedef struct {
  quota calls;
  quota reply_bytes;  // of large replies that their clients have yet to take
  uploads *uploads;
} server_limits;

typedef struct {
  loop *loop;
  loop *helper;    // parses a large request and packs its reply, which takes milliseconds
  grpc_call *rpc;  // taken over
  server_limits *limits;
  const method *method;
  service *callee;
  call_origin origin;
  bool recorded;  // counts as a request (rpc/request_record.h), which a health check does not
  double deadline;
  double stall_seconds;
  status refusal;      // unless OK, the call only sends this status
  loop_task *on_gone;  // runs when nothing of the call is left
  void *context;
} server_call_options;

void server_call_start(const server_call_options *options);
