// One rank's memory for the host tier, and the two threads that copy pages to it and back.
//
// A long session takes tens of thousands of copies, and queueing them takes as long as many steps,
// so the runner's thread only hands batches over. The thread that saves pages also pins the memory,
// a little at a time and somewhat ahead of need.
#pragma once

#include "model/backend.h"
#include "model/run/pass.h"
#include "model/run/runner.h"

typedef struct host_copier host_copier;

// Only reserves address space. The arguments must outlive the copier.
MUST_USE status host_copier_create(backend *device, const placed_state *states, int state_count,
                                   size_t size_bytes, host_copier **out);

// Drops the batches that have not begun. Accepts NULL.
void host_copier_destroy(host_copier *self);

// `layout` is rank 0's, and `block_bytes` is the same in every call.
void host_copier_queue(host_copier *self, const copy_batch *copies, const host_layout *layout,
                       size_t block_bytes);

void host_copier_await(host_copier *self, copy_marks wanted);
copy_progress host_copier_progress(host_copier *self);

// A batch that fails still counts as ended.
MUST_USE status host_copier_health(host_copier *self);

void host_copier_set_listener(host_copier *self, copy_listener *listener, void *context);
