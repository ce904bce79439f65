#include "model/state/kv_plan.h"

#include "base/numbers.h"

// Spare memory is shared out so that all pools fill together under sequences of this length.
enum { TYPICAL_TOKENS = 8192 };

// The recurrent states that a slot can make use of: its own, and snapshots.
enum { SLOT_STATES = 2 + SNAPSHOT_LIMIT };

enum { STATE_PAGE_LIMIT = 1 << 16 };  // Published models need about a hundred.

int kv_pool_of(const runner_capacity *capacity, const state_spec *state) {
  if (state->kind == STATE_RECURRENT) return NO_POOL;
  const pool_shape *pool = capacity->pools;
  for (; pool < capacity->pools + capacity->pool_count; pool++) {
    if (pool->window == state->window) break;
  }
  return (int)(pool - capacity->pools);
}

bool kv_holds_pieces(const piece_memory *shape, const state_spec *state) {
  return state->kind == STATE_PAGED && !state->window && state->unit_bytes == shape->unit_bytes;
}

piece_memory kv_piece_shape(const state_spec *states, int count) {
  piece_memory shape = {0};
  for (const state_spec *state = states; state < states + count; state++) {
    if (!shape.layers) shape.unit_bytes = state->unit_bytes;
    shape.layers += kv_holds_pieces(&shape, state);
  }
  shape.unit_pieces = shape.unit_bytes / PIECE_BYTES;
  return shape;
}

static status count_state_pages(const state_spec *states, int count, runner_capacity *capacity) {
  size_t pieces = 0;
  for (const state_spec *state = states; state < states + count; state++) {
    if (state->kind == STATE_RECURRENT) pieces += state->unit_bytes / PIECE_BYTES;
  }
  if (!pieces) return ok();
  piece_memory shape = kv_piece_shape(states, count);
  size_t page_pieces = (size_t)shape.layers * shape.unit_pieces;
  if (!page_pieces || pieces / page_pieces >= STATE_PAGE_LIMIT) {
    return failure(STATUS_UNIMPLEMENTED,
                   "recurrent states lie in the pages of full attention, and the model has no "
                   "such layer, or only ones with too few keys");
  }
  capacity->state_pool = kv_pool_of(capacity, &(state_spec){.kind = STATE_PAGED});
  capacity->state_pages = (int)DIVIDE_UP(pieces, page_pieces);
  return ok();
}

status kv_find_pools(const state_spec *states, int count, runner_capacity *capacity) {
  capacity->pool_count = 0;
  for (const state_spec *state = states; state < states + count; state++) {
    int pool = kv_pool_of(capacity, state);
    if (pool == NO_POOL) continue;
    if (pool == POOL_LIMIT) {
      return failure(STATUS_UNIMPLEMENTED, "the layers have more than %d kinds of sliding_window",
                     POOL_LIMIT);
    }
    if (pool == capacity->pool_count) {
      capacity->pools[capacity->pool_count++] = (pool_shape){.window = state->window};
    }
    capacity->pools[pool].page_bytes += state->unit_bytes;
  }
  return count_state_pages(states, count, capacity);
}

size_t kv_queued_bytes(const runner_capacity *capacity) {
  size_t pages = DIVIDE_UP(capacity->queue_depth * capacity->step_tokens, PAGE_TOKENS), total = 0;
  for (int i = 0; i < capacity->pool_count; i++) {
    if (capacity->pools[i].window) total += pages * capacity->pools[i].page_bytes;
  }
  return total;
}

int kv_pages_held(const pool_shape *pool, int length, int queued) {
  int all = DIVIDE_UP(length, PAGE_TOKENS);
  return pool->window ? MIN(all, DIVIDE_UP(pool->window + queued, PAGE_TOKENS) + 2) : all;
}

static int state_pages_in(const runner_capacity *capacity, int pool) {
  return pool == capacity->state_pool ? capacity->state_pages : 0;
}

// Gives each pool the least that one sequence needs. Returns their bytes, or SIZE_MAX if a pool
// would pass `page_limit`.
static size_t fit_one_sequence(runner_capacity *capacity, int length, int page_limit) {
  size_t bytes = 0;
  int queued =
      capacity->queue_depth * capacity->step_tokens + draft_reach(capacity, capacity->draft_limit);
  for (int i = 0; i < capacity->pool_count; i++) {
    pool_shape *pool = &capacity->pools[i];
    pool->page_count = kv_pages_held(pool, length, queued);
    if (pool->page_count > page_limit) return SIZE_MAX;
    pool->page_count += LEAST_STATES * state_pages_in(capacity, i);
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

// A short sequence needs as much of a sliding-window pool as a typical one, so that pool would fill
// first. Gives it one window for each slot, from at most a sixth of the spare memory, and returns
// the bytes that are left.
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
    double state_pages = (double)capacity->slots * SLOT_STATES * state_pages_in(capacity, i);
    pool->page_count =
        (int)MIN(pages, MIN(MIN(all_slots_full, page_limit) + state_pages, INT32_MAX));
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
