// A kind of block: its weights, its state, its share for one rank, and its operations.
//
// Each kind is one file here. The forward pass, sharding, sizing and `sheaf inspect` know blocks
// only through this table.
#pragma once

#include "model/description.h"
#include "model/parallel/sharder.h"
#include "model/run/pass.h"
#include "model/state/state.h"

typedef struct {
  const char *role;  // under which its size is reported, such as "attention"
  const char *name;  // of its product, such as "q, k and v"; NULL if no `linear_op` reads it
  matrix *weights;
  const routing_spec *routing;  // NULL unless it is an expert bank or its router
  bool is_bank;
} block_matrix;

enum { BLOCK_MATRIX_LIMIT = 6 };
typedef struct {
  block_matrix items[BLOCK_MATRIX_LIMIT];  // up to the first whose `weights` is NULL
} block_matrices;

struct block_kind {
  size_t size_bytes;  // of its struct

  block_matrices (*list_matrices)(const layer_block *self);

  // NULL, or returns the state that the block writes. `kv_item_bytes` is the size of one element of
  // the KV cache.
  state_spec (*state)(const layer_block *self, size_t kv_item_bytes);

  // Turns `self`, a copy of the whole block, into one rank's share. Every matrix must go through
  // `sharder_cut`, even one that stays whole.
  void (*shard)(layer_block *self, sharder *cutter);

  // Records the operations of f (description.h), and returns where they leave its result. A split
  // block's result must be unweighted sums in a buffer from `pass_sums`, for the all-reduce.
  add_norm_branch (*run)(const layer_block *self, pass *p);
};

// Appends a block to a layer, zeroed but for its kind and a `scalar` of 1. Release it with `free`.
void *layer_add_block(layer_description *layer, const block_kind *kind);

// Frees the layers and their blocks, but no weights.
void layers_destroy(layer_description *layers, int count);

// Sets the entry of each state that a block of the model writes.
void list_states(const model_description *model, size_t kv_item_bytes, state_spec *states);

// The matrices of all blocks, in order. The caller frees the items.
typedef ARRAY(block_matrix) block_matrix_list;
block_matrix_list list_block_matrices(const model_description *model);
