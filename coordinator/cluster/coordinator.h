// A service of sheaf.v1.Inference in front of workers. It has no weights of its own.
//
//     calls -> catalog -+-> model version: sessions -> text front -> router -+-> worker
//                       +-> model version ...                                +-> worker
//                                                                                  ^
//     discovery -> members: a link to each address, and its reports ---------------+
//
// Create and destroy it from a thread other than the loop.
#pragma once

#include "rpc/grpc/client.h"
#include "session/keeper.h"

typedef struct {
  const char *workers;  // HOST:PORT,...
  client_options access;
  double worker_timeout_seconds;    // of silence, after which a worker is lost
  double failover_timeout_seconds;  // for which a call waits for a worker to move to
} coordinator_options;

// It runs on the keeper's loop, and the keeper must outlive it.
MUST_USE status coordinator_create(const coordinator_options *options, session_keeper *keeper,
                                   service **out);

// Once its callers have seen every call end. Accepts NULL.
void coordinator_destroy(service *base);

// From any thread: whether a worker has ever joined.
bool coordinator_is_ready(const service *base);

// From any thread: whether a worker takes calls now.
bool coordinator_has_worker(const service *base);
