// A gated delta net or Mamba-2: linear attention over a recurrent state.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  delta_net_spec spec;
  matrix *input;  // its two parts are the two groups of `delta_columns`
  matrix *gates;  // b and a, which quantizers leave alone
  matrix *output;
} delta_net_block;

extern const block_kind delta_net_kind;
