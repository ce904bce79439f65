// A client of one Valkey primary, on the loop, over hiredis's asynchronous connection.
//
// Commands are pipelined and answered in order. The first makes a connection, and each connection
// resolves the name anew. Commands that can't have run, because the login failed or the server is
// now a replica, try the name's other addresses. If the connection breaks, or is silent for too
// long, all that wait fail with UNAVAILABLE and the next command makes another.
#pragma once

#include <hiredis/hiredis.h>

#include "session/store.h"

typedef struct valkey valkey;

// `reply` is NULL after a failure, which includes an error reply from the server.
typedef void valkey_done(void *context, const status *result, const redisReply *reply);

// From another thread.
MUST_USE status valkey_create(loop *owner, const valkey_options *options, valkey **out);

// From another thread. Waits for the commands under way.
void valkey_destroy(valkey *self);

// `done` comes later.
void valkey_send(valkey *self, const byte_string *words, int count, valkey_done *done,
                 void *context);
