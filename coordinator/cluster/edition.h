// A model as clients see it, and its stack in a coordinator:  sessions -> text front -> router.
//
// Workers whose descriptions are equal serve one edition, even if their weights differ.
#pragma once

#include "coordinator/cluster/router.h"
#include "rpc/cluster.h"
#include "session/sessions.h"
#include "text/language.h"

typedef struct {
  const worker_link *link;
  target *target;
  uint32_t context;
} edition_worker;

typedef struct {
  served_model served;
  language *language;
  router router;
  service *text_front, *sessions;
  ARRAY(edition_worker) workers;  // the newest last
} edition;

// From a thread other than the loop: both take a while.
MUST_USE status edition_create(const describe_reply *description, session_keeper *keeper,
                               double failover_seconds, edition **out);

// Once it has no worker and no call. Accepts NULL.
void edition_destroy(edition *self);

// The rest is for the loop. The link must last until its worker leaves.
target *edition_add_worker(edition *self, worker_link *link, const worker_report *report);
void edition_report(edition *self, target *worker, const worker_report *report, bool draining);
void edition_remove_worker(edition *self, target *worker, bool crashed);
