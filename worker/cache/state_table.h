// One sequence's recurrent state, and the snapshots of it that the prefix cache keeps.
//
// A state is a fixed number of pages of a KV pool (model/state/recurrent.h). A snapshot is a state
// at the end of a KV page. Its pages are published under keys made from that page's, and age with
// all others; it is lost with the first of them. Steps write snapshots as they pass them, and read
// one in place of the sequence's own state, so nothing is ever copied.
#pragma once

#include "model/step/step.h"
#include "worker/cache/page_pool.h"

// Its pool, and the pages of one state. A model without recurrent layers has none.
typedef struct {
  page_pool *pool;
  int pages;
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

bool snapshot_exists(state_pool states, const page_key *key);

// Makes a snapshot, if it is still there, the last to be evicted or the first.
void snapshot_refresh(state_pool states, const page_key *key);
void snapshot_forget(state_pool states, const page_key *key);

// Takes pages for an empty table, which starts from a snapshot or, without a key, from nothing.
// Those of two states must be available.
void state_table_attach(state_table *self, state_pool states, const page_key *key);

// Takes pages for a snapshot at a position that no step so far can reach.
void state_table_add_snapshot(state_table *self, state_pool states, int position);

// For its next step. It is valid until the table next changes.
step_states state_table_queue(state_table *self);

// A step of it has ended.
void state_table_release_origin(state_table *self, state_pool states);

// The first pending snapshot is written.
void state_table_publish(state_table *self, state_pool states, const page_key *key);

// Empties a table that no step under way uses.
void state_table_detach(state_table *self, state_pool states);

void state_table_deinit(state_table *self);
