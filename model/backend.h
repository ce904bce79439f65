// What a runner needs of a device: memory, queues, and a way to run lists of operations.
//
// One thread drives a backend. Work joins its main queue in order and may run later; the first
// failure is reported by `wait`.
#pragma once

#include <stddef.h>

#include "base/status.h"
#include "model/ops/ops.h"
#include "model/state/host_layout.h"

// The banks that one router chooses from.
typedef struct {
  const routing_spec *routing;
  matrix *banks[2];
} expert_banks;

enum { EVENT_LIMIT = 4, NO_GRAPH = 0 };

typedef struct backend backend;
struct backend {
  char name[96];  // such as "GPU 0 (NVIDIA H200)"
  size_t operand_bytes;
  size_t driver_bytes;  // that the device's driver takes for the process, beside all allocations
  int queue_depth;      // steps worth having under way at once: 1 where work runs when it is queued
  int step_tokens;      // the size of step that suits it, given the memory
  int balanced_rows;    // with which a step's arithmetic takes as long as reading its weights
  bool scans_faster;    // a head of 8 bits takes much less time than one of 16
  void *queue;          // for collectives to join; NULL where work runs when it is queued

  // Frees the backend and all memory that it handed out.
  void (*destroy)(backend *self);

  // The bytes that `allocate` can still reasonably give, and those that have been taken.
  size_t (*free_bytes)(backend *self);
  size_t (*used_bytes)(backend *self);

  // Memory with undefined contents: the backend's own, or host memory that it copies fastest.
  status (*allocate)(backend *self, size_t size_bytes, void **out);
  status (*allocate_host)(backend *self, size_t size_bytes, void **out);

  // Reads matrices in, and sets each one's `placed`.
  status (*place)(backend *self, matrix *const *matrices, int count);

  // The same for all of a model's experts, with at most `size_bytes` of them in the backend's
  // memory at a time. NULL if that is the host's memory anyway.
  status (*place_offloaded)(backend *self, const expert_banks *layers, int count,
                            size_t size_bytes);

  // Checks that it can run these operations, and takes the working memory that they need, or the
  // same ones on fewer rows. `reserve_bytes` tells how much a new backend would take.
  status (*reserve)(backend *self, const any_op *ops, int count);
  size_t (*reserve_bytes)(backend *self, const any_op *ops, int count);

  // Loads the kernels of these operations without running them, so that no step waits for that.
  void (*load_kernels)(backend *self, const any_op *ops, int count);

  // Queues operations, which give the results that they would give one after another. The caller
  // promises that lists with equal keys are equal, so that a GPU may replay a CUDA graph.
  void (*run)(backend *self, const any_op *ops, int count, uint64_t graph_key);

  // Memory from `allocate_host` must stay untouched until a later event is reached. Other host
  // memory is done with when the call returns.
  void (*upload)(backend *self, void *to, const void *from_host, size_t size_bytes);
  void (*download)(backend *self, void *to_host, const void *from, size_t size_bytes);
  void (*fill)(backend *self, void *to, int byte, size_t size_bytes);

  // For the host tier, from other threads: one at a time for each direction. `copy_aside` returns
  // once its copies have ended. They run beside the main queue, in no order with it. `pin` makes
  // the caller's memory fast to copy, and is NULL where all is; no copy may cross its ends.
  status (*copy_aside)(backend *self, copy_direction direction, const copy_op *copies, int count);
  status (*pin)(backend *self, void *memory, size_t size_bytes);
  void (*unpin)(backend *self, void *memory);

  // Sets one of EVENT_LIMIT events at the end of the main queue, and blocks until one is reached.
  void (*record_event)(backend *self, int event);
  status (*wait)(backend *self, int event);
};
