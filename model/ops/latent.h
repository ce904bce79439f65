// Multi-head latent attention (MLA), in its absorbed form, and the indexer that makes it sparse.
//
// A token caches one entry for all heads: its latent c, its rotated key k, and any key of the
// indexer's. Head h's score is scale * (Wk[h]' q . c + q_rotated . k), and its value Wv[h] c. A
// layer is these operations, of which a single rank needs none in brackets:
//
//     product      the low-rank query, the latent and the keys
//     latent_store
//     product      the heads' queries, and the indexer's
//     latent_index
//     latent_absorb
//     [all-gather of the queries and the candidates]
//     [latent_choose]
//     latent_attend
//     [all-to-all of the results]
//     latent_expand
//     product      the output
//
// Ranks split the heads' weights by head and the cache by token. So each attends with all heads
// over its own tokens, and then merges all ranks' results for its own heads.
#pragma once

#include "model/ops/attention.h"
#include "model/step/batch.h"

typedef struct operand operand;

// The indexer scores each token that a row sees by the sum over heads of weight * relu(query .
// key). The row attends to the `top_k` best, and ties go to the earlier token.
typedef struct {
  int heads;  // 0: the layer has no indexer of its own. Every rank has all of them.
  int size;   // of a query or key, whose first `rope.size` elements get RoPE
  int top_k;  // also where the layer uses an earlier one's choice; 0: it attends to all
  bool interleaved;
  vector *key_norm;  // a LayerNorm's weights, before the rotation
  vector *key_bias;
  float epsilon;
} indexer_spec;

typedef struct {
  int heads;        // this rank's
  int head_places;  // the most heads that any rank has; arrays are padded to it
  int rank;
  int ranks;  // that split the cache: 1 where the block is whole

  int query_rank;  // 0: the queries have no low-rank step
  int latent_size;
  int plain_size;  // qk_nope_head_dim: a query has these, then `rope.size` with RoPE
  int value_size;
  float scale;  // of the scores
  rope_spec rope;
  bool interleaved;  // RoPE pairs 2i with 2i + 1. Either way, no element changes its place.
  vector *query_norm;
  vector *latent_norm;
  float epsilon;  // of those two
  indexer_spec indexer;
} latent_spec;

// ---- The cache is [pages][latent_page_slots][latent_entry_size] operands. A *place* is an entry's
// index in it. Of each page's tokens a rank holds every `ranks`-th, from token `rank` on.

static inline int latent_key_size(const latent_spec *spec) {
  return spec->latent_size + spec->rope.size;
}

static inline int latent_entry_size(const latent_spec *spec) {
  return latent_key_size(spec) + (spec->indexer.heads ? spec->indexer.size : 0);
}

FORMULA int latent_page_slots(int ranks) {
  return (PAGE_TOKENS + ranks - 1) / ranks;
}

FORMULA bool latent_holds(int rank, int ranks, int position) {
  return position % PAGE_TOKENS % ranks == rank;
}

// A position's place, on the rank that holds it. `table` is its sequence's page table.
FORMULA int latent_place(int ranks, const int32_t *table, int position) {
  return table[position / PAGE_TOKENS] * latent_page_slots(ranks) + position % PAGE_TOKENS / ranks;
}

typedef struct {
  const batch *batch;
  const latent_spec *spec;
  int pool;
  operand *cache;  // Places that no token has written may hold anything, NaN included.
} latent_layer;

// Some columns of a product's output. Both are multiples of 4 floats.
typedef struct {
  const float *first;
  int stride;
} column_range;

// Normalizes the low-rank query. Normalizes and rotates each row's entry, and stores it if this
// rank holds its position.
typedef struct {
  latent_layer layer;
  column_range low_rank;   // [query_rank]
  column_range keys;       // [latent_key_size]
  column_range index_key;  // [indexer.size], with an indexer
  operand *normalized;     // [rows][query_rank]
} latent_store_op;

// A token that a row may attend to. A list of them is sorted by position, and padded with
// NO_POSITION.
enum { NO_POSITION = -1 };
typedef struct {
  float score;
  int32_t position;
} index_candidate;

// The places of the tokens that each row attends to on this rank, in order of position. They hold
// for every layer of the pool. A row that sees no more than `top_k` tokens, on all ranks together,
// attends to all of them, and a backend need not list them or their candidates.
typedef struct {
  int32_t *places;  // [rows][top_k]; NULL: all that it sees
  int32_t *counts;  // [rows]
} chosen_tokens;

// Finds each row's `top_k` best among the tokens of this rank.
typedef struct {
  latent_layer layer;
  int context;                  // No position is this high.
  column_range queries;         // [indexer.heads][indexer.size], not yet rotated
  column_range weights;         // [indexer.heads]
  index_candidate *candidates;  // [rows][top_k], on one of several ranks
  chosen_tokens chosen;         // on the only rank
} latent_index_op;

// Keeps those of this rank's candidates that are among the `top_k` best of all ranks'.
typedef struct {
  latent_layer layer;
  const index_candidate *candidates;  // rank 0's [rows][top_k]
  size_t rank_bytes;                  // from one rank's to the next's
  chosen_tokens chosen;
} latent_choose_op;

// absorbed = scale * query_growth * (Wk' q, rotated q). Head places past `heads` get zeros.
typedef struct {
  latent_layer layer;
  column_range queries;  // [heads][plain_size + rope.size]
  const matrix *key_up;  // Wk', dense: [heads * latent_size][plain_size]
  operand *absorbed;     // [rows][head_places][latent_key_size]
} latent_absorb_op;

// A head's partial result is `latent_size` operands, the mean of the latents under its softmax, and
// then a float, the scores' log-sum-exp. Over no tokens they are zeros and -INFINITY.
FORMULA size_t latent_result_bytes(int latent_size, size_t operand_bytes) {
  return latent_size * operand_bytes + 16;
}

// Attends causally with all ranks' heads, over the entries that this rank holds.
typedef struct {
  latent_layer layer;
  const operand *absorbed;  // rank 0's [rows][head_places][latent_key_size]
  size_t rank_bytes;        // from one rank's to the next's; a multiple of 16
  chosen_tokens chosen;
  void *results;  // [ranks][rows][head_places], by the rank whose heads they are
} latent_attend_op;

// Merges each head's partial results by their log-sum-exp, and multiplies by Wv.
typedef struct {
  latent_layer layer;
  const void *results;     // [ranks][rows][head_places], by the rank that attended
  const matrix *value_up;  // Wv, dense: [heads * value_size][latent_size]
  operand *output;         // [rows][heads][value_size]
} latent_expand_op;
