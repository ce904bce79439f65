// Chooses the worker on which a call's first token should come soonest. That time is estimated in
// tokens of prefill:
//
//     the prompts ahead of it + its own prompt's uncached part + a penalty for each stream
//
// The sum is divided by the worker's speed, which also sets its fair share of the load. Tokens that
// it has cached only in host memory cost a small fraction of a token each.
//
// The penalty is higher for streams beyond the worker's fair share, and for those that wait for a
// slot. There is also one for a worker that has lately computed more than its share, as it evicts
// sooner. So a session stays with its KV pages until waiting there would cost more than computing
// them again.
#pragma once

#include "coordinator/routing/state.h"

typedef struct {
  target *worker;  // NULL: none can take it now
  size_t cached_tokens;
} placement;

// Whether the worker could ever run the call.
bool can_serve(const target *worker, const route *call);

// Whether it takes new calls now.
bool is_open(const routing *self, const target *worker);

placement choose_worker(routing *self, const route *call);

// The same, as if no worker's queue had a limit.
placement choose_full_worker(routing *self, const route *call);

// Where a suspect (routing.h) should run alone: the worker with the fewest calls to move away.
placement choose_for_trial(const routing *self, const route *call);
