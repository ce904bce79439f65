// Which worker suits a call best. The time to its first token is reckoned in tokens of prefill:
//
//     the prompts ahead of it + its own prompt's uncached part + a penalty for each stream
//
// That is divided by the worker's speed, which also sets its share of the load. Tokens that it has
// cached only in host memory count a little.
//
// The penalty is higher for streams beyond the worker's share, and for those that have no slot. A
// worker that has lately computed more than its share, and so evicts sooner, pays one too. So a
// session stays with its pages until waiting there would cost more than computing them again.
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

// The one with the fewest calls to clear away.
placement choose_for_trial(const routing *self, const route *call);
