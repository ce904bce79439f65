// A model as data: what a family's config and tensors come to, with no family left in it.
//
// With rms(x) = x / sqrt(mean(x^2) + epsilon) and N(x) = rms(x) * weight, a layer computes
//
//     h += branch_scale * attention(h)
//     h = (h + branch_scale * N_sum(dense(h) + experts(h))) * scalar
//
// where each block is N_output(f(N_input(h))). A NULL norm or block is left out.
//
// In one rank's share of a model (shard.h), f of a `split` block is the sum of all ranks' results.
#pragma once

#include "model/weights/weights.h"

// Layers that keep the same span of keys share a pool of KV pages.
enum { POOL_LIMIT = 2 };

typedef struct {
  vector *input_norm;
  matrix *qkv;  // rows: query heads, key heads, then value heads unless `value_from_key`
  matrix *output;
  vector *output_norm;

  int heads;
  int kv_heads;
  int head_size;
  int window;           // keys that a query sees, its own included; 0: all
  float scale;          // of the scores
  bool value_from_key;  // the value is the key's projection, before its norm and rotation
  bool value_norm;      // v = rms(v)
  vector *query_norm;   // [head_size], before the rotation
  vector *key_norm;
  vector *frequencies;  // [head_size / 2]: element i turns with i + head_size / 2
  float rope_scale;     // multiplies the cosine and the sine
  vector *sinks;        // NULL, or [heads]: a score that takes a share of the softmax
  bool split;
} attention_block;

typedef struct {
  vector *input_norm;
  matrix *gate_up;  // NULL: the layer has no such block
  matrix *down;
  vector *output_norm;
  bool split;
} feed_forward_block;

// Weights are the softmax of the scores, for the `top_k` highest. Ties go to the lowest expert.
typedef struct {
  vector *input_norm;  // NULL: the router reads the experts' input
  matrix *scores;
  int top_k;
  bool renormalize;      // the chosen weights are scaled to sum to 1
  vector *expert_scale;  // NULL, or [experts]: multiplies the final weights
  index_range held;      // the experts that the banks hold; empty: all
} router_block;

typedef struct {
  attention_block attention;
  feed_forward_block dense;
  feed_forward_block experts;
  router_block router;
  vector *sum_norm;
  float scalar;
} layer_description;

typedef struct {
  int vocabulary;
  int hidden;
  int context;  // the most positions that the model was built for
  float epsilon;
  float branch_scale;

  matrix *embedding;
  float embedding_scale;
  int layer_count;
  layer_description *layers;
  vector *final_norm;
  matrix *head;       // the embedding itself where they are tied
  float logit_scale;  // logit = cap * tanh(logit_scale * sum / cap)
  float logit_cap;    // 0: none
  int first_token;    // whose row is the first of the embedding and the head

  // NULL, or as a plan for the head has made them (head.h).
  matrix *head_residual;  // adds to the head, and to an embedding that is tied to it
  matrix *head_scan;      // a narrow copy
  vector *head_reaches;   // how far each of its rows may be off: see narrow.h

  // Every vector and matrix named above, once each.
  int vector_count;
  vector **vectors;
  int matrix_count;
  matrix **matrices;
} model_description;

// Whether routes choose among its matrices. A rank's bank may have only one.
static inline bool is_bank(const model_description *model, const matrix *weights) {
  for (int i = 0; i < model->layer_count; i++) {
    const feed_forward_block *experts = &model->layers[i].experts;
    if (weights == experts->gate_up || weights == experts->down) return true;
  }
  return false;
}
