// One connection to a Valkey server, on the loop. hiredis speaks the protocol; libevent has the
// socket and its TLS.
//
// Commands are pipelined and answered in order. The first makes the connection. If that breaks, or
// is silent for too long, all that wait fail with UNAVAILABLE and the next command makes another.
#pragma once

#include <hiredis/hiredis.h>

#include "base/loop.h"
#include "rpc/message.h"

typedef struct valkey valkey;

// `reply` is NULL after a failure, which an error from the server is too.
typedef void valkey_done(void *context, const status *result, const redisReply *reply);

// From another thread. The arguments are those of `valkey_store_create`.
MUST_USE status valkey_create(loop *owner, const char *url, const char *authority, valkey **out);

// From another thread. Waits for the commands under way.
void valkey_destroy(valkey *self);

void valkey_send(valkey *self, const byte_string *words, int count, valkey_done *done,
                 void *context);
