// What the models of one process share: the store, the sessions that its calls hold, and the counts
// of each tenant's streams and images. Create and destroy it from a thread other than the loop.
#pragma once

#include "session/image_memory.h"
#include "session/store.h"
#include "session/tally.h"

typedef struct {
  loop *loop;
  session_store *store;
  session_limits limits;
  map leases;  // those that hold their session, by its key
  tally streams;
  image_memory image_files;
} session_keeper;

// Takes over the store. NULL keeps sessions in memory.
session_keeper *session_keeper_create(loop *owner, session_limits limits, session_store *store);

// After the layers that use it. Accepts NULL.
void session_keeper_destroy(session_keeper *self);

// On the loop: answers a Release, which needs no model.
void session_keeper_release(session_keeper *self, call *incoming);
