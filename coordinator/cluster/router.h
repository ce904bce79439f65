// What stands in for the engine in a coordinator: a service that answers stateless Prefill and
// Decode calls (rpc/inference.h) by relaying them to workers. It lives on the loop.
//
// When routing moves a call, the router sends the same request to the new worker, with the tokens
// so far added to its prompt. Whatever the old worker still says is dropped, so the layers above
// see one unbroken stream.
#pragma once

#include "base/map.h"
#include "coordinator/routing/routing.h"
#include "rpc/cluster.h"
#include "rpc/inference.h"

// How to reach a worker. This is the `owner` of its `target` in routing.h.
typedef struct {
  service *client;
  const char *address;
  char *fingerprint;
  uint64_t instance;
  uint64_t mux_id;  // of its Watch call
} worker_link;

typedef struct {
  service base;
  routing *routing;
  double failover_seconds;  // how long a call may wait for a worker
  map attempts;             // those that are current, by their tag
  uint64_t last_tag;
} router;

void router_init(router *self, loop *owner, double failover_seconds);
void router_deinit(router *self);

// Carries out routing's decisions. Call it after each event that is passed to routing.h.
void router_apply_decisions(router *self);

// Takes the replies that came on the worker's Watch (worker/multiplexer.h).
void router_deliver(router *self, const worker_link *from, const watch_reply *news);

// Times that a call of any router has gone to another worker.
uint64_t router_failover_count(void);
