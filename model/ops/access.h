// The memory that an operation reads and writes. A backend may reorder or overlap two operations
// unless they conflict.
//
// Weights are left out, as nothing writes them. So are the batch's page tables and counts.
#pragma once

#include "model/ops/ops.h"

typedef enum {
  ACCESS_READ,
  ACCESS_WRITE,  // and perhaps read

  // A read of what earlier steps or `prepare` wrote: a batch's rows, cursors, and older keys and
  // values. A GPU's kernel starts on these before it waits for the kernel ahead of it.
  ACCESS_READ_EARLY,
} access_mode;

typedef struct memory_access {
  uintptr_t start;
  size_t size_bytes;  // 1 for an array that is only ever named by its start
  access_mode mode;
} memory_access;

enum { ACCESS_LIMIT = 12 };
typedef struct access_list {
  int count;
  memory_access items[ACCESS_LIMIT];
} access_list;

access_list op_accesses(const any_op *op, size_t operand_bytes);

// Whether they share a byte, and one of them writes it.
static inline bool accesses_conflict(memory_access a, memory_access b) {
  return (a.mode == ACCESS_WRITE || b.mode == ACCESS_WRITE) && a.start < b.start + b.size_bytes &&
         b.start < a.start + a.size_bytes;
}
