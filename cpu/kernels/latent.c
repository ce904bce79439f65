// Latent attention with one head in each lane, and a running softmax that takes a run of entries at
// a time. An entry is both key and value.
#include <float.h>
#include <math.h>
#include <string.h>

#include "cpu/kernels/exponential.h"
#include "cpu/kernels/tile.h"

enum { RUN_ENTRIES = 32 };

typedef struct {
  panel_column highest;   // score so far
  panel_column total;     // of e^(score - highest)
  panel_column *queries;  // [latent_key_size]
  panel_column *sums;     // [latent_size]: of e^(score - highest) * latent
} softmax;

INLINE void attend_run(softmax *state, const latent_group *group, int vectors, int first,
                       int count) {
  int size = latent_key_size(group->spec), latent_size = group->spec->latent_size;
  float entries[RUN_ENTRIES][size];  // side by side, wherever their places are
  const float *inputs[MAX(latent_size, RUN_ENTRIES)];
  for (int i = 0; i < count; i++) {
    size_t place = group->places[first + i];
    inputs[i] = memcpy(entries[i], group->cache + place * latent_entry_size(group->spec),
                       sizeof entries[i]);
  }
  _Alignas(64) panel_column scores[RUN_ENTRIES] = {0};
  accumulate((tile_operands){state->queries, size, 0, 1, vectors}, inputs, count, scores);
  for (int v = 0; v < vectors; v++) {
    floats highest = state->highest[v];
    for (int i = 0; i < count; i++) highest = choose(scores[i][v] > highest, scores[i][v], highest);
    floats fade = exponential(state->highest[v] - highest);
    state->highest[v] = highest;
    state->total[v] *= fade;
    for (int i = 0; i < count; i++) {
      state->total[v] += scores[i][v] = exponential(scores[i][v] - highest);
    }
    for (int d = 0; d < latent_size; d++) state->sums[d][v] *= fade;
  }
  for (int d = 0; d < latent_size; d++) inputs[d] = (const float *)entries + d;
  accumulate((tile_operands){scores, count, 0, size, vectors}, inputs, latent_size, state->sums);
}

void FOR_LEVEL(attend_latent)(const latent_group *group) {
  int size = latent_key_size(group->spec), latent_size = group->spec->latent_size;
  _Alignas(64) panel_column queries[size], sums[latent_size];
  memset(queries, 0, sizeof queries);
  memset(sums, 0, sizeof sums);
  softmax state = {.queries = queries, .sums = sums};
  for (int v = 0; v < PANEL_VECTORS; v++) state.highest[v] = splat(-FLT_MAX);
  for (int i = 0; i < group->count; i++) {
    for (int d = 0; d < size; d++) queries[d][i / LANES][i % LANES] = group->queries[i][d];
  }
  for (int first = 0; first < group->place_count; first += RUN_ENTRIES) {
    int count = MIN(RUN_ENTRIES, group->place_count - first);
    if (group->count <= LANES) {
      attend_run(&state, group, 1, first, count);
    } else {
      attend_run(&state, group, PANEL_VECTORS, first, count);
    }
  }
  for (int i = 0; i < group->count; i++) {
    int v = i / LANES, lane = i % LANES;
    float total = state.total[v][lane], *result = group->results[i];
    for (int d = 0; d < latent_size; d++) result[d] = total == 0 ? 0 : sums[d][v][lane] / total;
    result[latent_size] = state.highest[v][lane] + logf(total);
  }
}
