// What a runner needs of a device: memory, queues, and a way to run lists of operations.
//
// One thread drives a backend. Work joins its main queue in order and may run later; the first
// failure is reported by `wait`.
#pragma once

#include <stddef.h>

#include "base/status.h"
#include "model/ops/ops.h"
#include "model/state/host_layout.h"

// One MoE layer's expert weights: its gate and up bank, then its down bank.
typedef struct {
  const routing_spec *routing;
  matrix *banks[2];
} expert_banks;

enum { EVENT_LIMIT = 4, NO_GRAPH = 0 };

typedef struct backend backend;
struct backend {
  char name[96];  // such as "GPU 0 (NVIDIA H200)"
  size_t operand_bytes;
  size_t driver_bytes;  // what the driver itself takes for the process, beyond all allocations
  int queue_depth;      // steps to keep in flight; 1 where work runs as it is queued
  int step_tokens;      // the tokens in a step that suit it, given the memory
  int balanced_rows;    // the rows at which a step's arithmetic takes as long as its weight reads
  bool scans_faster;    // an 8-bit head is much faster than a 16-bit one, so refining pays
  void *queue;          // the CUDA stream for collectives; NULL where work runs as it is queued

  // Frees the backend and all memory that it handed out.
  void (*destroy)(backend *self);

  // The bytes that `allocate` can still reasonably give, and those that have been taken.
  size_t (*free_bytes)(backend *self);
  size_t (*used_bytes)(backend *self);

  // Uninitialized memory: on the device, or pinned on the host.
  status (*allocate)(backend *self, size_t size_bytes, void **out);
  status (*allocate_host)(backend *self, size_t size_bytes, void **out);

  // Loads matrices in two parts. `place` gives them memory and sets each one's `placed`, which is
  // enough to plan with. They hold their weights once `finish_placing` returns. It also calls
  // `meanwhile`, unless that is NULL, perhaps while other threads are still loading them.
  status (*place)(backend *self, matrix *const *matrices, int count);
  status (*finish_placing)(backend *self, matrix *const *matrices, int count,
                           status (*meanwhile)(void *context), void *context);

  // Both parts, for all of a model's experts, which stay in host memory with at most `size_bytes`
  // of them cached on the device. NULL for a backend that computes in host memory anyway.
  status (*place_offloaded)(backend *self, const expert_banks *layers, int count,
                            size_t size_bytes);

  // Checks that the backend can run these operations, and allocates their workspace, which also
  // serves the same operations on fewer rows. `reserve_bytes` tells how much that would take on a
  // new backend.
  status (*reserve)(backend *self, const any_op *ops, int count);
  size_t (*reserve_bytes)(backend *self, const any_op *ops, int count);

  // Loads the kernels of these operations without running them, so that no step waits for that.
  void (*load_kernels)(backend *self, const any_op *ops, int count);

  // Queues operations. They may overlap, but give the same results as if run in order. Lists with
  // equal keys must be equal, so that a GPU may replay a CUDA graph; NO_GRAPH asks for none.
  void (*run)(backend *self, const any_op *ops, int count, uint64_t graph_key);

  // Memory from `allocate_host` must stay untouched until a later event is reached. Other host
  // memory is done with when the call returns.
  void (*upload)(backend *self, void *to, const void *from_host, size_t size_bytes);
  void (*download)(backend *self, void *to_host, const void *from, size_t size_bytes);
  void (*fill)(backend *self, void *to, int byte, size_t size_bytes);

  // For the host tier. Other threads call these, at most one for each direction. `copy_aside`
  // blocks until its copies have ended; they run beside the main queue and are not ordered with it.
  // `pin` page-locks the caller's memory, and is NULL where that gains nothing. No copy may cross
  // either end of a pinned range.
  status (*copy_aside)(backend *self, copy_direction direction, const copy_op *copies, int count);
  status (*pin)(backend *self, void *memory, size_t size_bytes);
  void (*unpin)(backend *self, void *memory);

  // `record_event` puts one of EVENT_LIMIT events at the end of the main queue, and `wait` blocks
  // until the queue has reached it.
  void (*record_event)(backend *self, int event);
  status (*wait)(backend *self, int event);
};

MUST_USE static inline status backend_load(backend *self, matrix *const *matrices, int count) {
  TRY(self->place(self, matrices, count));
  return self->finish_placing(self, matrices, count, NULL, NULL);
}

// Waits for all that is queued. It uses event 0.
MUST_USE static inline status backend_finish(backend *self) {
  self->record_event(self, 0);
  return self->wait(self, 0);
}
