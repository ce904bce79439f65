// Finds workers through DNS: it resolves a list of HOST:PORT every two seconds, on a thread of its
// own. Create and destroy it from a thread other than the loop.
#pragma once

#include "base/loop.h"
#include "base/memory.h"

typedef struct discovery discovery;

typedef struct {
  char *address;          // numeric, with its port
  const char *host_name;  // as it was listed; lasts as long as the discovery
} found_address;

typedef ARRAY(found_address) address_list;

// Runs on the loop. A name that can't be resolved for the moment keeps its last addresses.
typedef void discovery_done(void *context, const address_list *found);

// `list` has commas between its entries.
MUST_USE status discovery_create(loop *owner, const char *list, discovery_done *done, void *context,
                                 discovery **out);

// Accepts NULL.
void discovery_destroy(discovery *self);
