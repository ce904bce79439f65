// Self-attention with grouped queries, over paged keys and values.
#pragma once

#include "model/blocks/block.h"

typedef struct {
  layer_block base;
  attention_spec spec;
  matrix *qkv;   // with `attention_input_width` rows
  matrix *gate;  // NULL, or an output gate: the result is multiplied by sigmoid(gate x)
  matrix *output;
  qk_norm_spec qk_norm;
} attention_block;

extern const block_kind attention_kind;

// For callers that supply the normalized input themselves, as drafters do. `attention_apply`
// records the whole block, and `attention_store` only what writes its keys and values.
add_norm_branch attention_apply(const attention_block *self, pass *p, const operand *input);
void attention_store(const attention_block *self, pass *p, const operand *input);

// Records what lies between the qkv and output projections: norms, RoPE, KV store and attention.
operand *attention_attend(const attention_block *self, pass *p, float *qkv, bool stores_only);

// Refuses a model whose keys or values E4M3 can't tell apart, such as Qwen2.5.
MUST_USE status attention_check_fp8_cache(const model_description *model);

// Gives the block query and key norms that span all heads, in place of one for each head.
void add_qk_norm(attention_block *self, vector *query_weights, vector *key_weights);

// The bytes of one page of one block's keys and values.
static inline size_t attention_page_bytes(const attention_spec *spec, size_t kv_item_bytes) {
  return kv_item_bytes * 2 * PAGE_TOKENS * spec->kv_heads * spec->head_size;
}
