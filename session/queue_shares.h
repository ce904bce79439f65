// Counts each tenant's running and waiting calls, on one worker or on all the workers of a model,
// to decide who may still join a full queue.
//
// One tenant may fill a queue. A full queue still takes calls from a tenant that has less than an
// equal share of it. So no tenant shuts out another, and no accepted call is evicted. With n
// tenants, the queue exceeds its limit by a factor of about log n at worst. A zeroed one is empty.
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
// each of the tenant's other requests counts as one call, however many choices it has.
bool queue_shares_entitle(const queue_shares *self, const char *tenant, uint64_t group_id,
                          size_t limit);

// Once every call has left.
void queue_shares_deinit(queue_shares *self);
