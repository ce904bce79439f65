// The arena and the limits of one parse or one rendering.
//
// All memory belongs to the workspace and is released with it, so `reject` reports an error by a
// longjmp back to `workspace_run`.
#pragma once

#include <setjmp.h>
#include <stdnoreturn.h>

#include "base/memory.h"

// Starts zeroed.
typedef struct {
  ARRAY(void *) blocks;
  char *next;
  size_t left_bytes, taken_bytes, steps;
  int depth;
  int line;       // of the template, for messages
  bool forgives;  // JINJA_FORGIVING
  jmp_buf escape;
  status failure;
} workspace;

MUST_USE status workspace_run(workspace *work, void (*task)(void *context), void *context);
void workspace_deinit(workspace *work);

// Zeroed memory.
void *take_memory(workspace *work, size_t count, size_t item_bytes)
    __attribute__((returns_nonnull));
#define TAKE(work, type, count) ((type *)take_memory(work, count, sizeof(type)))

noreturn void reject(workspace *work, const char *format, ...) PRINTF_LIKE(2);

// A step is about as long as handling one value, or this many bytes.
enum { BYTES_PER_STEP = 8 };
void spend(workspace *work, size_t steps);

// Call these around each recursive call. `descend` checks the depth, and spends a step.
void descend(workspace *work);
static inline void ascend(workspace *work) {
  work->depth--;
}
