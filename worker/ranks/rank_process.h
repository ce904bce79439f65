// What every rank has: a watch, collectives, and a share of the model to load.
#pragma once

#include "worker/ranks/admission.h"
#include "worker/ranks/watch.h"

enum { JOIN_SECONDS = 600, LOAD_SECONDS = 3600 };

typedef struct {
  watch *watch;
  collectives *peers;
} rank_process;

// What a rank has once it is loaded.
typedef struct {
  runner_capacity capacity;
  digest share;
} readiness;

const collectives_kind *collectives_for(const backend *device);

drafter_identity identify_drafter(const rank_parts *parts);
tower_identity identify_tower(const rank_parts *parts);

// Joins the collectives, and makes the runner. It leaves the watch with a limit on the load.
MUST_USE status rank_process_load(rank_process *self, const rank_parts *parts,
                                  const assignment *given, runner **out);

// After the load, which has brought the same bytes into memory.
digest rank_process_hash_share(const rank_parts *parts, const assignment *given);

// Once the watch has failed and the device is destroyed.
void rank_process_deinit(rank_process *self);
