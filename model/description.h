// A model as plain data. A family builds it from a config and tensors, and nothing in it depends on
// the family.
//
// A model is an embedding, layers and a head, and a layer is a list of blocks (model/blocks). With
// rms(x) = x / sqrt(mean(x^2) + epsilon) and N(x) = rms(x) * weight, each block in turn computes
//
//     h = (h + branch_scale * N_sum(N_output(f(N_input(h))))) * scalar
//
// A NULL norm is left out. A `parallel` block reads the same h as the one before it, and the two
// results are added inside its N_sum.
#pragma once

#include "model/weights/weights.h"

typedef struct block_kind block_kind;

// The start of each kind's own struct.
typedef struct {
  const block_kind *kind;
  vector *input_norm;
  vector *input_bias;  // NULL, or N_input is a layer norm with this bias
  vector *output_norm;
  vector *sum_norm;
  float scalar;
  bool parallel;
  int state;   // the number of the state that it keeps or reads, if its kind has one (state.h)
  bool split;  // tensor parallel: f is the sum of all ranks' results (shard.h)
} layer_block;

enum { LAYER_BLOCK_LIMIT = 4 };

typedef struct {
  int block_count;
  layer_block *blocks[LAYER_BLOCK_LIMIT];
} layer_description;

// Per-layer embeddings (layer_input.h). Each matrix gives all layers' inputs, side by side.
typedef struct {
  matrix *table;  // NULL: the model has none
  float scale;
  matrix *projection;
  vector *norm;
} layer_embeddings;

typedef struct {
  int vocabulary;
  int hidden;
  int context;  // the most positions that the model was built for
  float epsilon;
  float branch_scale;

  matrix *embedding;
  float embedding_scale;
  layer_embeddings per_layer;
  int layer_count;
  layer_description *layers;
  int state_count;  // Its blocks name states below this. A drafter's own follow its target's.
  vector *final_norm;
  matrix *head;       // the embedding itself where they are tied
  float logit_scale;  // logit = cap * tanh(logit_scale * sum / cap)
  float logit_cap;    // 0: none
  int first_token;    // the token of row 0 of the embedding and the head: 0 unless sharded

  // NULL unless the head's plan (head.h) has made them.
  matrix *head_residual;  // adds to the head, and to an embedding that is tied to it
  matrix *head_scan;      // the 8-bit copy that a refined head scans
  vector *head_reaches;   // an error bound for each row of that copy (narrow.h)

  // Every vector and matrix named above or in a block, once each.
  int vector_count;
  vector **vectors;
  int matrix_count;
  matrix **matrices;
} model_description;

// Walks the blocks of all layers. It starts zeroed, and `next_block` gives NULL after the last.
typedef struct {
  int layer;
  int index;
} block_iterator;

layer_block *next_block(const model_description *model, block_iterator *at);

// The bytes that the weights take in their encodings.
size_t matrix_bytes(const matrix *weights);
size_t model_bytes(const model_description *model);
