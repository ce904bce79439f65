// A dense MLP, which is also a shared expert when it is `parallel` to a mixture.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  matrix *gate_up;
  bool gelu;  // For an MLP with no gate: the activation is GELU, not squared ReLU.
  matrix *down;
  vector *result_gate;  // NULL, or the result is multiplied by sigmoid(result_gate . input)
} mlp_block;

extern const block_kind mlp_kind;
