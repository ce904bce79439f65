// Attention with one query in each lane, and a running softmax that takes a page at a time. Pages
// start at fixed positions, and one that a query does not see leaves its lane as it was.
#include <assert.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/kernels/exponential.h"
#include "cpu/kernels/tile.h"

typedef struct {
  const attention_spec *spec;
  integers last_keys[PANEL_VECTORS];
  words key_counts[PANEL_VECTORS];  // that a query sees, at most
  panel_column highest;             // score so far
  panel_column total;               // of e^(score - highest)
  panel_column *queries;            // [head_size]
  panel_column *sums;               // [head_size]: of e^(score - highest) * value
} softmax;

// Turns the products with keys from position `first` on into their weights.
INLINE void weigh(softmax *state, int v, int first, int count, panel_column *scores) {
  const attention_spec *spec = state->spec;
  floats highest = state->highest[v];
  for (int i = 0; i < count; i++) {
    integers seen = (words)(state->last_keys[v] - (first + i)) < state->key_counts[v];
    scores[i][v] = choose(seen, scores[i][v] * spec->scale, splat(-INFINITY));
    highest = choose(scores[i][v] > highest, scores[i][v], highest);
  }
  floats fade = exponential(state->highest[v] - highest);
  floats total = state->total[v] * fade;
  for (int i = 0; i < count; i++) {
    scores[i][v] = exponential(scores[i][v] - highest);
    total += scores[i][v];
  }
  for (int d = 0; d < spec->head_size; d++) state->sums[d][v] *= fade;
  state->highest[v] = highest;
  state->total[v] = total;
}

// Keys and values are read across their rows, in an order that the processor cannot foresee.
INLINE void prefetch(const float *rows, int count) {
  for (int i = 0; i < count; i += CACHE_LINE_WORDS) __builtin_prefetch(rows + i);
}

// Takes in `count` keys of one page, and their values.
INLINE void attend_page(softmax *state, int vectors, const float *keys, int first, int count) {
  int size = state->spec->head_size;
  const float *inputs[MAX(size, PAGE_TOKENS)];
  _Alignas(64) panel_column scores[PAGE_TOKENS] = {0};
  const float *values = keys + PAGE_TOKENS * size;
  prefetch(keys, count * size);
  prefetch(values, count * size);
  for (int i = 0; i < count; i++) inputs[i] = keys + i * size;
  accumulate((tile_operands){state->queries, size, 0, 1, vectors}, inputs, count, scores);
  for (int v = 0; v < vectors; v++) weigh(state, v, first, count, scores);
  for (int d = 0; d < size; d++) inputs[d] = values + d;
  accumulate((tile_operands){scores, count, 0, size, vectors}, inputs, size, state->sums);
}

// The keys and values of the page that holds `position`, in FP32.
static const float *read_page(const query_group *group, int position, float *widened) {
  int count = 2 * PAGE_TOKENS * group->spec->head_size;
  size_t page = group->pages[group->table + position / PAGE_TOKENS];
  size_t offset = page * group->spec->kv_heads * count;
  if (!group->fp8_cache) return (const float *)group->cache + offset;
  encoding_widen(NUMBER_E4M3, group->cache + offset, count, widened);
  return widened;
}

static void attend_pages(softmax *state, const query_group *group) {
  const attention_spec *spec = group->spec;
  int size = spec->head_size;
  float widened[group->fp8_cache ? 2 * PAGE_TOKENS * size : 1];
  int first = spec->window ? MAX(0, group->queries[0].position - spec->window + 1) : 0;
  int end =
      group->queries[group->count - 1].position + group->queries[group->count - 1].keys_ahead + 1;
  while (first < end) {
    int count = MIN(PAGE_TOKENS - first % PAGE_TOKENS, end - first);
    const float *keys = read_page(group, first, widened) + first % PAGE_TOKENS * size;
    if (group->count <= LANES) {
      attend_page(state, 1, keys, first, count);
    } else if (group->count <= 2 * LANES) {
      attend_page(state, 2, keys, first, count);
    } else {
      attend_page(state, PANEL_VECTORS, keys, first, count);
    }
    first += count;
  }
}

void FOR_LEVEL(attend_group)(const query_group *group) {
  assert(group->count > 0 && group->count <= PANEL_ROWS);
  const attention_spec *spec = group->spec;
  int size = spec->head_size;
  _Alignas(64) panel_column queries[size], sums[size];
  memset(queries, 0, sizeof queries);
  memset(sums, 0, sizeof sums);
  uint32_t window = spec->window ? spec->window : INT32_MAX;
  softmax state = {.spec = spec, .queries = queries, .sums = sums};
  for (int i = 0; i < group->count; i++) {
    int v = i / LANES, lane = i % LANES;
    state.last_keys[v][lane] = group->queries[i].position + group->queries[i].keys_ahead;
    state.key_counts[v][lane] = window + group->queries[i].keys_ahead;
    state.highest[v][lane] = spec->sinks ? spec->sinks->placed[group->queries[i].head] : -FLT_MAX;
    state.total[v][lane] = spec->sinks ? 1 : 0;
    for (int d = 0; d < size; d++) queries[d][v][lane] = group->queries[i].values[d];
  }
  attend_pages(&state, group);
  for (int i = 0; i < group->count; i++) {
    int v = i / LANES, lane = i % LANES;
    for (int d = 0; d < size; d++) {
      group->queries[i].values[d] = sums[d][v][lane] / state.total[v][lane];
    }
  }
}
