#include "text/jinja/workspace.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/numbers.h"

// Real templates stay within these even on the largest request. They allow about a second, and a
// few copies of that request.
enum { STEP_LIMIT = 100000000, DEPTH_LIMIT = 1000, MEMORY_LIMIT_BYTES = 512 << 20 };
enum { BLOCK_BYTES = 32 << 10 };

status workspace_run(workspace *work, void (*task)(void *context), void *context) {
  if (setjmp(work->escape)) return work->failure;
  task(context);
  return ok();
}

void workspace_deinit(workspace *work) {
  for (size_t i = 0; i < work->blocks.count; i++) free(work->blocks.items[i]);
  free(work->blocks.items);
}

static void *add_block(workspace *work, size_t size_bytes) {
  void *block = allocate(size_bytes, 1);
  ARRAY_PUSH(&work->blocks, block);
  return block;
}

void *take_memory(workspace *work, size_t count, size_t item_bytes) {
  if (count >= (MEMORY_LIMIT_BYTES - work->taken_bytes) / (item_bytes + sizeof(void *))) {
    reject(work, "it needs more than the limit of %d MiB", MEMORY_LIMIT_BYTES >> 20);
  }
  size_t size_bytes = ROUND_UP(MAX(count * item_bytes, 1), sizeof(void *));
  work->taken_bytes += size_bytes;
  if (size_bytes > BLOCK_BYTES / 4) return add_block(work, size_bytes);
  if (size_bytes > work->left_bytes) {
    work->next = add_block(work, BLOCK_BYTES);
    work->left_bytes = BLOCK_BYTES;
  }
  work->left_bytes -= size_bytes;
  work->next += size_bytes;
  return work->next - size_bytes;
}

void reject(workspace *work, const char *format, ...) {
  char words[STATUS_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(words, sizeof words, format, arguments);
  va_end(arguments);
  work->failure = failure(STATUS_INVALID_ARGUMENT, "line %d: %s", work->line, words);
  longjmp(work->escape, 1);
}

void spend(workspace *work, size_t steps) {
  work->steps += steps;
  if (work->steps > STEP_LIMIT)
    reject(work, "it takes more than the limit of %d steps", STEP_LIMIT);
}

void descend(workspace *work) {
  spend(work, 1);
  if (++work->depth > DEPTH_LIMIT)
    reject(work, "it nests deeper than the limit of %d", DEPTH_LIMIT);
}
