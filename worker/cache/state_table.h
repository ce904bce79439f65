// One sequence's recurrent state, and the snapshots of it that the prefix cache keeps.
//
// A state takes a fixed number of pages of a KV pool (model/state/recurrent.h). A snapshot is a
// copy of the state at the end of a KV page. Its pages are published under keys derived from that
// page's key, and are evicted like any others; losing one loses the snapshot. Steps write snapshots
// as they pass their positions, and a resuming sequence's first step reads one directly, so no
// state is ever copied on the device.
#pragma once

#include "model/step/step.h"
#include "worker/cache/host_tier.h"

// The pool from which one sequence takes its states.
typedef struct {
  page_pool *pool;
  int pages;  // that one state takes; 0 without recurrent layers
  host_tier *tier;
  int pool_number;
  tier_user *user;
} state_pool;

typedef struct {
  int32_t *own;     // the pages of its own state
  int32_t *origin;  // NULL, or the snapshot that it resumes from
  bool has_run;     // a step has been queued, so later ones read `own`

  // Snapshots that steps have yet to write, in the order of their positions.
  int pending_count;
  int positions[SNAPSHOT_LIMIT];
  int32_t *pending[SNAPSHOT_LIMIT];
} state_table;

// Whether all its pages are cached, in either tier. `key` is that of the KV page that it ends.
bool snapshot_exists(state_pool states, const page_key *key);

// Of a snapshot's pages on the device: `refresh` makes them the last to be evicted, and `forget`
// frees them.
void snapshot_refresh(state_pool states, const page_key *key);
void snapshot_forget(state_pool states, const page_key *key);

// Lists the pages of the snapshot that an empty table is to start from. They must then be fetched.
void state_table_request_origin(state_table *self, state_pool states, const page_key *key,
                                page_requests *requests);

// Takes pages for its own state, which must be available.
void state_table_attach(state_table *self, state_pool states);

// Takes pages for a snapshot at a position that no step so far can reach.
void state_table_add_snapshot(state_table *self, state_pool states, int position);

// The states that its next step reads and writes. They are valid until the table next changes.
step_states state_table_queue(state_table *self);

// Call it once a step has ended, after which the snapshot that it resumed from is not read again.
void state_table_release_origin(state_table *self, state_pool states);

// Publishes the first pending snapshot, which a step has written. With `saves`, the host tier will
// save it before it is evicted.
void state_table_publish(state_table *self, state_pool states, const page_key *key, bool saves);

// Empties a table that no step under way uses.
void state_table_detach(state_table *self, state_pool states);

void state_table_deinit(state_table *self);
