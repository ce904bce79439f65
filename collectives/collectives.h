// The collectives of one model's ranks, on a backend's memory: all-reduce (`sum`), all-gather
// (`gather`) and all-to-all (`exchange`).
//
// Every rank calls the same operations in the same order, from one thread at a time. Each is queued
// on `queue`, the backend's CUDA stream if it has one. A sum leaves the same bits on every rank. An
// operation waits for the other ranks until it is aborted, so whoever owns a group must watch it.
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

// What ranks need to find each other, like an ncclUniqueId. Rank 0 makes it for all.
typedef struct {
  char bytes[128];
} ticket;

typedef struct collectives collectives;

typedef struct {
  MUST_USE status (*make_ticket)(ticket *out);

  // May wait for the other ranks. NCCL takes the calling thread's current GPU.
  MUST_USE status (*join)(const ticket *group, int rank, int ranks, collectives **out);

  void (*sum)(collectives *self, float *values, size_t count, void *queue);

  // Only for GPUs, whose 16-bit numbers are BF16.
  void (*sum_bf16)(collectives *self, uint16_t *values, size_t count, void *queue);

  // `all` is [ranks][size_bytes], and already holds this rank's part.
  void (*gather)(collectives *self, void *all, size_t size_bytes, void *queue);

  // Both are [ranks][size_bytes]. Rank r gets part r of `from`, and sends part r of `to`.
  void (*exchange)(collectives *self, const void *from, void *to, size_t size_bytes, void *queue);

  // For `collectives_abort`: ends the waits under way, without waiting itself.
  void (*interrupt)(collectives *self);

  // Any CUDA graph that recorded its operations must be destroyed first.
  void (*destroy)(collectives *self);

  // Optional, for whoever watches the group: aborts it after a failure that no operation has
  // returned. It does not wait.
  void (*poll)(collectives *self);
} collectives_kind;

enum { COLLECTIVES_WINDOW_BYTES = 8 << 20 };

struct collectives {
  const collectives_kind *kind;
  int rank;
  int ranks;

  // NULL, or memory in which small sums take the least time. Every rank must use the same place.
  void *window;

  atomic_uint meetings;  // barriers that this rank has reached; only CPU ranks count them
  atomic_bool aborting;
  atomic_bool aborted;
  status cause;
};

extern const collectives_kind nccl_collectives;           // for GPUs; loads NCCL when first used
extern const collectives_kind shared_memory_collectives;  // for CPUs of one host

// Makes this rank's operations end at once from now on, with undefined results. An operation that
// fails does the same. Any thread may call either of these, and the first cause is kept.
void collectives_abort(collectives *self, status cause);
MUST_USE status collectives_health(const collectives *self);
