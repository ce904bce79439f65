// How pages lie in the host tier, and the copies that move them. Pure arithmetic.
//
// The pools share the tier by need, although their pages differ in size. So the tier is cut into
// equal blocks, and a page takes a fixed number of them, which need not be adjacent. The page's
// units (state.h) lie end to end across those blocks. Each rank keeps its own share of a page in
// its own memory, under the same block numbers.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "model/state/state.h"

typedef struct {
  size_t size_bytes;  // that this rank may take
  int block_count;    // 0: there is no tier
  int page_blocks[POOL_LIMIT];
} host_layout;

// Each direction has a queue of its own, whose batches are numbered from 1 and run in order.
typedef enum { TO_HOST, TO_DEVICE, DIRECTION_COUNT } copy_direction;

// A point in each queue: the number of a batch, or 0.
typedef struct {
  uint64_t batches[DIRECTION_COUNT];
} copy_marks;

// Pages that are copied in any order, so none may be written twice.
typedef struct {
  copy_direction direction;
  copy_marks after;  // it starts once these have ended
  int word_count;
  const int32_t *words;  // for each page: its pool, its number there, and its blocks
} copy_batch;

typedef struct {
  copy_marks ended;
  bool lacks_memory;  // The machine is short of memory, so the tier should use no new blocks.
} copy_progress;

static inline void copy_marks_raise(copy_marks *self, copy_marks other) {
  for (int i = 0; i < DIRECTION_COUNT; i++) {
    if (self->batches[i] < other.batches[i]) self->batches[i] = other.batches[i];
  }
}

static inline bool copy_marks_reached(copy_marks wanted, copy_marks ended) {
  return wanted.batches[TO_HOST] <= ended.batches[TO_HOST] &&
         wanted.batches[TO_DEVICE] <= ended.batches[TO_DEVICE];
}
