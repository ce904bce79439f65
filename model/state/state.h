// What a sequence keeps on the device from step to step.
//
// Each block that keeps something names one state, by its number. Another block may read the same
// one, as layers that share KV do. A *unit* is what one paged state keeps for PAGE_TOKENS tokens.
// Paged states with the same window form a pool, and a page of a pool is one unit of each of its
// states, so a sequence needs one page table for each pool. Recurrent states borrow pages of a pool
// (recurrent.h).
#pragma once

#include <stddef.h>

enum { PAGE_TOKENS = 32 };

// Enough for global and sliding attention, and a drafter's own windows.
enum { POOL_LIMIT = 4, NO_POOL = -1 };

typedef enum {
  STATE_NONE,
  STATE_PAGED,      // a unit for each PAGE_TOKENS tokens, which never changes once it is full
  STATE_RECURRENT,  // one unit of whole pieces for a sequence, which each token changes
} state_kind;

typedef struct {
  state_kind kind;
  int window;  // the latest tokens that a paged one keeps; 0: all
  size_t unit_bytes;
} state_spec;
