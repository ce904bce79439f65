// Attention and an MLP in which every product clamps its input and its output to stored bounds, as
// in the vision tower of Gemma 4 E2B and E4B. Every rank runs the whole tower, so these blocks are
// never sharded.
#pragma once

#include "model/blocks/attention.h"

typedef struct {
  matrix *weights;
  float input_least, input_most;
  float output_least, output_most;
} clipped_linear;

typedef struct {
  attention_block base;  // without matrices
  clipped_linear qkv[3];
  clipped_linear output;
} clipped_attention_block;

typedef struct {
  layer_block base;
  gating activation;
  clipped_linear gate, up, down;
} clipped_mlp_block;

extern const block_kind clipped_attention_kind, clipped_mlp_kind;

// As `attention_store`.
void clipped_attention_store(const clipped_attention_block *self, pass *p, const operand *input);
