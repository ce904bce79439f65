// What every rank has: a watch, collectives, and a share of the model to load.
#pragma once

#include "worker/ranks/admission.h"
#include "worker/ranks/watch.h"

enum { JOIN_SECONDS = 600, LOAD_SECONDS = 3600 };

typedef struct {
  watch *watch;
  collectives *peers;
} rank_process;

// What a rank reports to rank 0 once it is loaded.
typedef struct {
  runner_capacity capacity;
  digest share;  // the hash of its share of the checkpoint
} readiness;

const collectives_kind *collectives_for(const backend *device);

drafter_identity identify_drafter(const rank_parts *parts);
tower_identity identify_tower(const rank_parts *parts);

// Joins the collectives, and makes the runner. The watch is left with a deadline of LOAD_SECONDS,
// which the caller must lift.
MUST_USE status rank_process_load(rank_process *self, const rank_parts *parts,
                                  const assignment *given, runner **out);

// Call it after the load, which has brought the same bytes into the page cache.
digest rank_process_hash_share(const rank_parts *parts, const assignment *given);

// Once the watch has failed and the device is destroyed.
void rank_process_deinit(rank_process *self);
