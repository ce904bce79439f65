// The inner loops, compiled once for each instruction set.
//
// A vector's lanes belong to different outputs: rows of a matrix, queries, or one row's logits. So
// each sum is taken in one order, and its bits do not depend on what is computed beside it.
#pragma once

#include "model/backend.h"

enum {
  PANEL_ROW_LIMIT = 32,  // the most `panel_rows` of any instruction set
  BLOCK_COLUMNS = 16,    // columns that always share their scale
};

// `panel_rows` consecutive rows of a matrix, still encoded. Each plane is cut into 32-bit words and
// transposed, so that one load fetches the same word of many rows:
//
//     word 0 of row 0, word 0 of row 1, ... | word 1 of row 0, word 1 of row 1, ... | ...
//
// Codes are padded with zeros to whole blocks, and a matrix's last panel with rows of zeros.
typedef struct {
  const encoding *scheme;
  int columns;
  const uint32_t *words[PLANE_COUNT];  // NULL: no such plane
} panel;

// The queries that read one KV head, for some consecutive tokens of one sequence: at most
// `panel_rows` of them.
typedef struct {
  const attention_spec *spec;
  const uint8_t *cache;  // the KV head's keys in page 0
  bool fp8_cache;
  const int32_t *pages;  // of the pool, for the whole batch
  int table;             // where the sequence's page table starts in `pages`
  int count;
  struct {
    int position;
    int keys_ahead;  // that it sees
    int head;
    float *values;  // the query, which its result replaces
  } queries[PANEL_ROW_LIMIT];
} query_group;

// At most `panel_rows` heads of one row of latent attention, and the entries that they attend to.
typedef struct {
  const latent_spec *spec;
  const float *cache;
  const int32_t *places;
  int place_count;
  int count;
  const float *queries[PANEL_ROW_LIMIT];
  float *results[PANEL_ROW_LIMIT];
} latent_group;

// One value head's inputs to the delta rule (delta_net.h).
typedef struct {
  int key_size;
  int value_size;
  const float *query;
  const float *key;
  const float *value;
  float decay;  // e^g
  float beta;
  bool corrects;  // else u = beta v
} delta_token;

typedef struct {
  const char *name;
  int panel_rows;

  // out[column - first][row] = the weights before their row scales. The columns start a block and
  // lie in one super-group, and `out` has room for whole blocks.
  void (*widen)(const panel *weights, int first, int count, float *out);

  // sums[i][row] = the product of the panel and inputs[i].
  void (*multiply)(const panel *weights, const float *const *inputs, int count, float *sums);

  void (*attend)(const query_group *group);
  void (*attend_latent)(const latent_group *group);

  // Updates a state with a token, and writes the token's output.
  void (*delta_rule)(const delta_token *token, float *state, float *out);

  // Turns sums into logits, and returns whether all are finite.
  bool (*finish_logits)(float *sums, int count, float scale, float cap);

  // The sum of e^(value - highest).
  double (*sum_exponentials)(const float *values, int count, float highest);
} kernels;

extern const kernels kernels_baseline, kernels_avx2, kernels_avx512;
