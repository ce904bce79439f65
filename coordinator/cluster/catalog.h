// The model versions that a coordinator knows, and which of them a call is for. It lives on the
// loop.
//
// A model version is fetched from the first worker that has it. It is kept after its last worker
// leaves, so that its calls get UNAVAILABLE and not NOT_FOUND. It is dropped once another version
// of that name is served, or after an hour.
#pragma once

#include "coordinator/cluster/model_version.h"

typedef struct catalog catalog;

catalog *catalog_create(session_keeper *keeper, double failover_seconds);

// From another thread, once no call and no worker is left.
void catalog_destroy(catalog *self);

// Finds a model version by its id. An unknown one is fetched from `worker` in the background, and
// the result is UNAVAILABLE until it has loaded.
MUST_USE status catalog_obtain(catalog *self, uint64_t id, service *worker, model_version **out);

// Drops the model versions whose time is up.
void catalog_sweep(catalog *self);

// Hands a call to the model version of its `model` and `session_id`. For use as the result of
// `start`.
MUST_USE status catalog_forward(catalog *self, call *incoming);

void catalog_list_models(const catalog *self, call *incoming);

// Calls that wait for a worker.
int catalog_waiting_count(const catalog *self);
