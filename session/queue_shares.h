// Who has the calls that run or wait on a worker, or on all the workers of a model.
//
// Anyone may fill a queue. A full one still takes calls from a tenant that has less than an equal
// share of it, so nobody is refused because of another, and no call that was taken is thrown out.
// With n tenants, it passes its limit by a factor that grows as log n at worst. A zeroed one is
// empty.
#pragma once

#include <stdbool.h>

#include "session/tally.h"

typedef struct {
  tally calls, requests;  // by tenant; the calls of a group are one request
  tally group_calls;      // by group and tenant
} queue_shares;

// `amount` is 1 when a call comes, and -1 when it leaves.
void queue_shares_add(queue_shares *self, const char *tenant, uint64_t group_id, int amount);

// Whether a queue that has reached its `limit` should take this call. For a request's first call,
// the tenant's other requests count as one call each, so that their choices don't shut it out.
bool queue_shares_entitle(const queue_shares *self, const char *tenant, uint64_t group_id,
                          size_t limit);

// Once every call has left.
void queue_shares_deinit(queue_shares *self);
