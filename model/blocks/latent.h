// Multi-head latent attention (model/ops/latent.h), over all tokens or those that an indexer
// chooses.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  latent_spec spec;
  int indexer_state;  // the state of the block whose indexer it uses, which may be its own

  // Projects the block's input to the low-rank query (if any), the latent with its RoPE key, and
  // the indexer's key (if any).
  matrix *down;

  // Projects the low-rank query, or without one the input, to the heads' queries and the indexer's.
  matrix *queries;
  matrix *key_up;
  matrix *value_up;
  matrix *output;
  matrix *index_weights;  // NULL, or from the input: the weight of each of the indexer's heads
} latent_block;

extern const block_kind latent_kind;

// For drafters: only the operations that store the entries of a normalized input.
void latent_store(const latent_block *self, pass *p, const operand *input);

// Refuses a model with latent attention, whose cache has no FP8 form.
MUST_USE status latent_check_fp8_cache(const model_description *model);
