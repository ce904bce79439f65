// A gated delta net or Mamba-2: linear attention over a recurrent state.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  delta_net_spec spec;
  matrix *input;  // two parts: q, k and v, then z (see `delta_columns`)
  matrix *gates;  // b and a, apart from `input` because quantizers leave them dense
  matrix *output;
} delta_net_block;

extern const block_kind delta_net_kind;
