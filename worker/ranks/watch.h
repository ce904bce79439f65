// Each rank's watchdog thread, which ends every wait once any rank fails.
//
// A contact is the other end of a link: rank 0 has one for each other rank, and they each have one
// for rank 0. The watch sends heartbeats to its contacts and reads all that they send. It fails
// when a contact disconnects, falls silent or reports a fault, when this rank's collectives fail,
// or on rank 0 when a step makes no progress. It then aborts the collectives and tells the
// contacts. If it has not been destroyed 3 s later, it ends the process.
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

// A contact must outlive the watch. The collectives and the runner are not touched once the watch
// has failed.
void watch_add_contact(watch *self, contact *admitted);
void watch_set_peers(watch *self, collectives *peers);
void watch_set_runner(watch *self, const runner *model_runner);

// Sets a deadline, which replaces any earlier one and fails the watch once it passes. `task` goes
// into that message, and must be a literal.
void watch_allow(watch *self, double seconds, const char *task);

// The first cause is kept. CANCELLED is how rank 0 stops in good order, and the others with it.
void watch_fail(watch *self, status cause);
MUST_USE status watch_health(watch *self);

// The next NOTE_READY or NOTE_COMMAND, of the right size, to be freed; or NULL after `seconds` or a
// failure.
note *watch_next_note(watch *self, double seconds);
