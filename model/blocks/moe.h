// A mixture of experts: a router, and two banks with a gated MLP for each expert.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  vector *router_norm;  // NULL: the router reads the experts' input
  matrix *router;
  routing_spec routing;
  matrix *gate_up;
  matrix *down;
} moe_block;

extern const block_kind moe_kind;
