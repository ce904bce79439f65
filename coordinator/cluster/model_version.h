// A model as clients see it, and its stack in a coordinator:  sessions -> text front -> router.
//
// Workers whose Describe replies are equal (name, tokenizer, templates and defaults) serve one
// model version, even if their weights differ.
#pragma once

#include "coordinator/cluster/router.h"
#include "rpc/cluster.h"
#include "session/sessions.h"
#include "text/language.h"

typedef struct {
  const worker_link *link;
  target *target;
  uint32_t context;
} model_version_worker;

typedef struct {
  served_model served;
  language *language;
  router router;
  service *text_front, *sessions;
  ARRAY(model_version_worker) workers;  // the newest last
} model_version;

// From a thread other than the loop: both take a while.
MUST_USE status model_version_create(const describe_reply *description, session_keeper *keeper,
                                     double failover_seconds, model_version **out);

// Once it has no worker and no call. Accepts NULL.
void model_version_destroy(model_version *self);

// The rest is for the loop. The link must last until its worker leaves.
target *model_version_add_worker(model_version *self, worker_link *link,
                                 const worker_report *report);
void model_version_report(model_version *self, target *worker, const worker_report *report,
                          bool draining);
void model_version_remove_worker(model_version *self, target *worker, bool crashed);
