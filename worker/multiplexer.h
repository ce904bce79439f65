// Sends the replies of a coordinator's streams over its one Watch call. It lives on the loop.
//
// A gRPC message costs far more than the token in it, so the replies of a whole step travel in one:
//
//     on the Watch:      reply  reply ... reply  (empty)
//     on its own call:                                    reply ... last reply, status
//
// An empty entry on the Watch tells the coordinator to read the rest from the Decode call itself.
// That happens at the last reply, or sooner if the stream grows long, since only its own call has
// flow control for it.
#pragma once

#include <sys/queue.h>

#include "rpc/cluster.h"

typedef struct multiplexer {
  call *watch;
  LIST_HEAD(, muxed_stream) streams;  // the calls whose replies it still carries
  LIST_ENTRY(multiplexer) others;     // in the reporter's list
} multiplexer;

multiplexer *multiplexer_create(call *watch);

// Finishes the Watch, and ends the calls that still need it.
void multiplexer_destroy(multiplexer *self);

uint64_t multiplexer_id(const multiplexer *self);

// Passes a Decode to `below`, and carries its replies. A service's `start` may return the result.
MUST_USE status multiplexer_carry(multiplexer *self, call *incoming, service *below);
