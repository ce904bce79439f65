// A mixture of experts: a router, and two banks with an MLP for each expert.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  vector *router_norm;  // NULL: the router reads the experts' input
  matrix *router;
  routing_spec routing;
  matrix *gate_up;  // Without a gate, its activation is the square of ReLU.
  matrix *down;
  matrix *to_latent;    // NULL, or projects the input down to the experts' width
  matrix *from_latent;  // NULL, or projects their weighted sum back up
} moe_block;

extern const block_kind moe_kind;
