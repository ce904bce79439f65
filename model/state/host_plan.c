#include "model/state/host_plan.h"

#include "base/numbers.h"

// No page leaves more than this fraction of its blocks unused.
enum { WASTE_DIVISOR = 16 };

// A DMA engine is fastest between aligned addresses.
enum { BLOCK_ALIGNMENT = 256 };

// The typical session by which `host_tokens` estimates the tier's size. It keeps two sliding
// windows and two recurrent states: those at the end of its prompt and of its reply.
enum { SESSION_TOKENS = 32768, SESSION_SNAPSHOTS = 2 };

// Returns whether the waste is small.
static bool cut_pages(const runner_capacity *capacity, size_t block_bytes, host_layout *layout) {
  bool is_tight = true;
  for (int i = 0; i < capacity->pool_count; i++) {
    size_t page_bytes = capacity->pools[i].page_bytes;
    layout->page_blocks[i] = (int)MAX(DIVIDE_UP(page_bytes, block_bytes), 1);
    is_tight &= layout->page_blocks[i] * block_bytes <= page_bytes + page_bytes / WASTE_DIVISOR;
  }
  return is_tight;
}

// Blocks are as large as can be, since each one costs a copy or more.
host_layout host_plan(const runner_capacity *capacity, size_t size_bytes) {
  size_t least_bytes = SIZE_MAX;
  for (int i = 0; i < capacity->pool_count; i++) {
    least_bytes = MIN(least_bytes, MAX(capacity->pools[i].page_bytes, 1));
  }
  host_layout layout = {.size_bytes = size_bytes};
  for (size_t parts = 1; parts <= WASTE_DIVISOR; parts++) {
    if (cut_pages(capacity, DIVIDE_UP(least_bytes, parts), &layout)) break;
  }
  layout.block_count = (int)MIN(size_bytes / host_block_bytes(capacity, &layout), INT32_MAX);
  return layout;
}

size_t host_block_bytes(const runner_capacity *capacity, const host_layout *layout) {
  size_t size_bytes = 1;
  for (int i = 0; i < capacity->pool_count; i++) {
    size_bytes = MAX(size_bytes, DIVIDE_UP(capacity->pools[i].page_bytes, layout->page_blocks[i]));
  }
  return ROUND_UP(size_bytes, BLOCK_ALIGNMENT);
}

void host_layout_narrow(host_layout *self, const runner_capacity *other) {
  if (!self->block_count) return;
  size_t blocks = other->host.size_bytes / host_block_bytes(other, self);
  self->block_count = (int)MIN((size_t)self->block_count, blocks);
}

uint64_t host_tokens(const runner_capacity *capacity) {
  const host_layout *layout = &capacity->host;
  if (!layout->block_count) return 0;
  int length = MIN(capacity->context, SESSION_TOKENS);
  uint64_t blocks = 0;
  for (int i = 0; i < capacity->pool_count; i++) {
    int pages = MIN(SESSION_SNAPSHOTS * kv_pages_held(&capacity->pools[i], length, 0),
                    DIVIDE_UP(length, PAGE_TOKENS));
    if (i == capacity->state_pool) pages += SESSION_SNAPSHOTS * capacity->state_pages;
    blocks += (uint64_t)pages * layout->page_blocks[i];
  }
  return (uint64_t)layout->block_count * length / MAX(blocks, 1);
}
