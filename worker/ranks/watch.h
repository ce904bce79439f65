// The thread by which a rank watches the others, and which ends every wait once one of them fails.
//
// Rank 0 has a contact for each other rank, and they have one for rank 0. The watch sends beats to
// its contacts and reads all that they send. It fails when one goes, falls silent or reports a
// fault, when this rank's collectives fail, or on rank 0 when a step stands still. It then aborts
// the collectives and tells the contacts, and ends the process if that is still there 3 s later.
//
// Any thread may call it.
#pragma once

#include <sys/types.h>

#include "worker/ranks/link.h"
#include "worker/ranks/ranks.h"

typedef struct {
  int rank;
  char place[96];  // such as "process 4242" or "10.0.0.7"
  pid_t child;     // 0, or a process to kill at a failure
  rank_link link;
} contact;

// Turns what a contact did, such as "has gone", into a failure that names it.
MUST_USE status contact_blame(const contact *who, status deed);

typedef struct watch watch;

// A contact may be silent for `timeout_seconds`, and a step may stand still a little longer.
watch *watch_create(int rank, double timeout_seconds);

// Once it has failed.
void watch_destroy(watch *self);

// A contact must outlive the watch. The other two are not touched once it has failed.
void watch_add_contact(watch *self, contact *admitted);
void watch_set_peers(watch *self, collectives *peers);
void watch_set_runner(watch *self, const runner *model_runner);

// Fails the watch unless it is called again within `seconds`. `task` is a literal.
void watch_allow(watch *self, double seconds, const char *task);

// The first cause is kept. CANCELLED is how rank 0 stops in good order, and the others with it.
void watch_fail(watch *self, status cause);
MUST_USE status watch_health(watch *self);

// The next NOTE_READY or NOTE_COMMAND, of the right size, to be freed; or NULL after `seconds` or a
// failure.
note *watch_next_note(watch *self, double seconds);
