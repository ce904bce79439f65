// One address at which a worker may be. It lives on the loop.
//
// Its link is a connection with a Watch call, which brings the worker's reports. Once the worker is
// ready, it joins a model version and gets calls.
//
// Each link is a new connection, since the old one may have been cut silently. Timeouts are counted
// in timer ticks (beats), so a pause of this process is never mistaken for a worker's silence.
#pragma once

#include "base/map.h"
#include "coordinator/cluster/catalog.h"
#include "rpc/grpc/client.h"

#define BEAT_SECONDS 0.1

// What all members share.
typedef struct {
  dialer *dialer;
  catalog *catalog;
  int silent_beat_limit;
  map by_instance;  // those in a model version: a worker with two addresses joins once
} member_context;

typedef struct {
  member_context *shared;
  char *address, *host_name;
  bool listed;  // among the addresses that were last found; if not, it is drained

  worker_link link;
  call *watch;
  int quiet_beats;               // since its last report, or since the link ended
  int failures;                  // of links, in a row
  worker_report *latest;         // NULL until the link has a report
  model_version *model_version;  // NULL unless it has joined
  target *target;
  status problem;
} member;

member *member_create(member_context *shared, const char *address, const char *host_name);

// Only while it has no `watch`.
void member_destroy(member *self);

void member_beat(member *self);

// Ends its link, which is gone once the loop has settled.
void member_hang_up(member *self);
