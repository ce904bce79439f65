#include "model/state/kv_plan.h"

#include "base/numbers.h"

// Spare memory is shared out so that all pools fill together under sequences of this length.
enum { TYPICAL_TOKENS = 8192 };

int kv_pool_of(const runner_capacity *capacity, const state_spec *state) {
  const pool_shape *pool = capacity->pools;
  for (; pool < capacity->pools + capacity->pool_count; pool++) {
    if (pool->window == state->window && pool->recurrent == (state->kind == STATE_RECURRENT)) break;
  }
  return (int)(pool - capacity->pools);
}

status kv_find_pools(const state_spec *states, int count, runner_capacity *capacity) {
  capacity->pool_count = 0;
  for (const state_spec *state = states; state < states + count; state++) {
    int pool = kv_pool_of(capacity, state);
    if (pool == POOL_LIMIT) {
      return failure(STATUS_UNIMPLEMENTED,
                     "the layers have more than %d kinds of sliding_window or other state",
                     POOL_LIMIT);
    }
    if (pool == capacity->pool_count) {
      capacity->pools[capacity->pool_count++] =
          (pool_shape){.window = state->window, .recurrent = state->kind == STATE_RECURRENT};
    }
    capacity->pools[pool].page_bytes += state->unit_bytes;
  }
  return ok();
}

size_t kv_queued_bytes(const runner_capacity *capacity) {
  size_t pages = DIVIDE_UP(capacity->queue_depth * capacity->step_tokens, PAGE_TOKENS), total = 0;
  for (int i = 0; i < capacity->pool_count; i++) {
    if (capacity->pools[i].window) total += pages * capacity->pools[i].page_bytes;
  }
  return total;
}

int kv_pages_held(const pool_shape *pool, int length, int queued) {
  if (pool->recurrent) return 1;
  int all = DIVIDE_UP(length, PAGE_TOKENS);
  return pool->window ? MIN(all, DIVIDE_UP(pool->window + queued, PAGE_TOKENS) + 2) : all;
}

// Gives each pool the least that one sequence needs. Returns their bytes, or SIZE_MAX if a pool
// would pass `page_limit`.
static size_t fit_one_sequence(runner_capacity *capacity, int length, int page_limit) {
  size_t bytes = 0;
  for (int i = 0; i < capacity->pool_count; i++) {
    pool_shape *pool = &capacity->pools[i];
    pool->page_count = kv_pages_held(pool, length, capacity->queue_depth * capacity->step_tokens);
    if (pool->page_count > page_limit) return SIZE_MAX;
    bytes += pool->page_count * pool->page_bytes;
  }
  return bytes;
}

static int longest_that_fits(runner_capacity *capacity, int length, int page_limit,
                             size_t budget_bytes) {
  int fits = 0;
  while (fits < length) {
    int middle = length - (length - fits) / 2;
    if (fit_one_sequence(capacity, middle, page_limit) <= budget_bytes) {
      fits = middle;
    } else {
      length = middle - 1;
    }
  }
  return fits;
}

// Short sequences need as much of a window's pool as typical ones do, so it would fill first. Gives
// it a window for each slot, as far as a small part of the memory goes, and returns what is left.
static size_t favour_windows(runner_capacity *capacity, size_t spare_bytes) {
  enum { SPARE_DIVISOR = 6 };
  for (pool_shape *pool = capacity->pools; pool < capacity->pools + capacity->pool_count; pool++) {
    if (!pool->window) continue;
    size_t wanted = (size_t)capacity->slots * kv_pages_held(pool, capacity->context, 0);
    size_t pages = MIN(wanted, spare_bytes / SPARE_DIVISOR / pool->page_bytes);
    pool->page_count += (int)pages;
    spare_bytes -= pages * pool->page_bytes;
  }
  return spare_bytes;
}

static void share_out(runner_capacity *capacity, size_t spare_bytes, int page_limit) {
  int typical = MIN(capacity->context, TYPICAL_TOKENS);
  size_t sequence_bytes = 0;
  for (int i = 0; i < capacity->pool_count; i++) {
    sequence_bytes +=
        kv_pages_held(&capacity->pools[i], typical, 0) * capacity->pools[i].page_bytes;
  }
  double sequences = (double)spare_bytes / (double)sequence_bytes;
  double all_slots_full = (double)capacity->slots * (capacity->context + PAGE_TOKENS) / PAGE_TOKENS;
  for (int i = 0; i < capacity->pool_count; i++) {
    pool_shape *pool = &capacity->pools[i];
    double pages = pool->page_count + sequences * kv_pages_held(pool, typical, 0);
    pool->page_count = (int)MIN(pages, MIN(all_slots_full, page_limit));
  }
}

status kv_plan(int model_context, const runner_options *options, size_t budget_bytes,
               runner_capacity *capacity) {
  if (options->context > model_context) {
    return failure(STATUS_INVALID_ARGUMENT, "a context of %d tokens is more than the model's %d",
                   options->context, model_context);
  }
  int page_limit =
      options->kv_tokens ? (options->kv_tokens - 1) / PAGE_TOKENS + 1 : INT32_MAX / PAGE_TOKENS;
  int wanted = options->context ? options->context : model_context;
  capacity->context = longest_that_fits(capacity, wanted, page_limit, budget_bytes);
  if (capacity->context < MAX(options->context, 1)) {
    return failure(STATUS_RESOURCE_EXHAUSTED,
                   "a context of %d tokens does not fit in the memory for keys and values: %d does",
                   wanted, capacity->context);
  }
  size_t least_bytes = fit_one_sequence(capacity, capacity->context, page_limit);
  share_out(capacity, favour_windows(capacity, budget_bytes - least_bytes), page_limit);
  return ok();
}
