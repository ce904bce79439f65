// Gemma 4's per-layer embeddings. Each layer has an input e of its own for each token:
//
//     e = (sqrt(size) table[token] + N(projection h0 / sqrt(hidden))) / sqrt(2)
//
// Here h0 is the token's embedding. The layer's block adds output(gelu(gate h) * e) to the residual
// stream h.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;  // without an input norm
  int layer;
  gating activation;
  matrix *gate;
  matrix *output;
} layer_input_block;

extern const block_kind layer_input_kind;

// Sets the pass's `layer_inputs`, while its residual stream is still h0.
void record_layer_inputs(pass *p);
