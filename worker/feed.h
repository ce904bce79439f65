// A coordinator's Watch call, as the road for its streams' tokens. It lives on the loop.
//
// A gRPC message costs far more than the token in it, so the replies of a whole step travel in one:
//
//     on the Watch:      reply  reply ... reply  (empty)
//     on its own call:                                    reply ... last reply, status
//
// An empty delivery tells the coordinator to go on with the Decode call itself. That happens at the
// last reply, or sooner if the stream grows long, since only its own call can hold it back.
#pragma once

#include <sys/queue.h>

#include "rpc/cluster.h"

typedef struct feed {
  call *watch;
  LIST_HEAD(, rider) riders;  // the calls whose replies it still carries
  LIST_ENTRY(feed) others;    // for its owner
} feed;

feed *feed_create(call *watch);

// Finishes the Watch, and ends the calls that still need it.
void feed_destroy(feed *self);

uint64_t feed_id(const feed *self);

// Passes a Decode to `below`. For use as the result of `start`.
MUST_USE status feed_carry(feed *self, call *incoming, service *below);
