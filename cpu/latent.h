// What latent attention (latent.c) and its indexer (indexer.c) share.
#pragma once

#include "cpu/operations.h"

static inline const float *row_of(column_range range, size_t row) {
  return range.first + row * range.stride;
}

// Where the cache holds a position of a row's sequence.
static inline int place_of(const latent_layer *layer, int row, int position) {
  const batch *work = layer->batch;
  return latent_place(layer->spec->ranks, work->pages + work->tokens[row].table[layer->pool],
                      position);
}

static inline float *entry_at(const latent_layer *layer, size_t place) {
  return (float *)layer->cache + place * latent_entry_size(layer->spec);
}

// Lists the tokens that a row sees and this rank holds, in order, with scores of 0. The caller
// frees the list.
index_candidate *latent_list_held(const latent_layer *layer, int row, int *count);

// Applies RoPE to the first `rope->size` numbers of heads that lie `stride` apart.
void latent_rotate(const rope_spec *rope, bool interleaved, int position, int heads, int stride,
                   float *values);
