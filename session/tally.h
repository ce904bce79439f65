// A count for each tenant. A zeroed tally is empty, and one whose counts are 0 holds no tenant.
#pragma once

#include "base/map.h"

typedef struct {
  map by_tenant;
} tally;

size_t tally_get(const tally *self, const char *tenant);
void tally_add(tally *self, const char *tenant, int amount);

// Once every count is 0.
void tally_deinit(tally *self);
