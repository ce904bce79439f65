// The top service of a process with an engine. It answers sheaf.v1.Cluster, which reports the model
// and its load to coordinators, and passes all other calls down.
//
// Create and destroy it from a thread other than the event loop's.
#pragma once

#include "base/named_file.h"
#include "rpc/cluster.h"
#include "session/sessions.h"

// All that it points to must outlive the reporter.
typedef struct {
  const served_model *served;
  const named_files *files;
  service *engine;
  bool is_worker;  // or else it answers only Status
} reporter_options;

service *reporter_create(const reporter_options *options, service *below);

// Once its callers have seen every call end. Accepts NULL.
void reporter_destroy(service *base);

// Asks coordinators to move their streams. Their Watch calls end once the engine is idle.
void reporter_drain(service *base);

// For `served_model.tokenizer_id`.
uint32_t tokenizer_id_of(const char *name, const named_files *files);
