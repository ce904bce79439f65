// A dense gated MLP, which is also a shared expert when it is `parallel` to a mixture.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  matrix *gate_up;
  matrix *down;
} mlp_block;

extern const block_kind mlp_kind;
