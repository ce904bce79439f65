// One sequence's recurrent state, and the snapshots of it that the prefix cache keeps.
//
// A state is a fixed number of pages of a KV pool (model/state/recurrent.h). A snapshot is a state
// at the end of a KV page. Its pages are published under keys made from that page's, and age with
// all others; it is lost with the first of them. Steps write snapshots as they pass them, and read
// one in place of the sequence's own state, so none is copied on the device.
#pragma once

#include "model/step/step.h"
#include "worker/cache/host_tier.h"

// Where one sequence gets its states, and the pages of each. A model without recurrent layers has
// none.
typedef struct {
  page_pool *pool;
  int pages;
  host_tier *tier;
  int pool_number;
  tier_user *user;
} state_pool;

typedef struct {
  int32_t *own;
  int32_t *origin;  // NULL, or the snapshot that it resumes from
  bool has_run;     // so its own pages have its state

  // Snapshots that steps have yet to write, in the order of their positions.
  int pending_count;
  int positions[SNAPSHOT_LIMIT];
  int32_t *pending[SNAPSHOT_LIMIT];
} state_table;

// In either tier.
bool snapshot_exists(state_pool states, const page_key *key);

// Makes a snapshot, if it is still on the device, the last to be evicted or the first.
void snapshot_refresh(state_pool states, const page_key *key);
void snapshot_forget(state_pool states, const page_key *key);

// Lists the pages of the snapshot that an empty table is to start from. They must then be fetched.
void state_table_request_origin(state_table *self, state_pool states, const page_key *key,
                                page_requests *requests);

// Takes pages for its own state, which must be available.
void state_table_attach(state_table *self, state_pool states);

// Takes pages for a snapshot at a position that no step so far can reach.
void state_table_add_snapshot(state_table *self, state_pool states, int position);

// For its next step. It is valid until the table next changes.
step_states state_table_queue(state_table *self);

// A step of it has ended.
void state_table_release_origin(state_table *self, state_pool states);

// The first pending snapshot is written. With `saves`, it is to move to the host tier in its time.
void state_table_publish(state_table *self, state_pool states, const page_key *key, bool saves);

// Empties a table that no step under way uses.
void state_table_detach(state_table *self, state_pool states);

void state_table_deinit(state_table *self);
