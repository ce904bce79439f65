// What ranks must do together, whatever their backend and collectives. Every rank runs each check.
#pragma once

#include "collectives/collectives.h"
#include "model/backend.h"

typedef struct {
  backend *(*create_backend)(void);
  collectives *peers;
} rank_rig;

void check_collectives(const rank_rig *rig);
void check_sampling(const rank_rig *rig);
void check_model(const rank_rig *rig);

// Leaves the collectives aborted.
void check_abort(const rank_rig *rig);
