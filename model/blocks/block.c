#include "model/blocks/block.h"

#include <assert.h>

void *layer_add_block(layer_description *layer, const block_kind *kind) {
  assert(layer->block_count < LAYER_BLOCK_LIMIT);
  layer_block *added = layer->blocks[layer->block_count++] = allocate(1, kind->size_bytes);
  added->kind = kind;
  added->scalar = 1;
  return added;
}

void layers_destroy(layer_description *layers, int count) {
  for (int i = 0; layers && i < count; i++) {
    for (int j = 0; j < layers[i].block_count; j++) free(layers[i].blocks[j]);
  }
  free(layers);
}

block_matrix_list list_block_matrices(const model_description *model) {
  block_matrix_list list = {0};
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(model, &at));) {
    block_matrices own = each->kind->list_matrices(each);
    for (int i = 0; i < BLOCK_MATRIX_LIMIT && own.items[i].weights; i++) {
      ARRAY_PUSH(&list, own.items[i]);
    }
  }
  return list;
}

void list_states(const model_description *model, size_t kv_item_bytes, state_spec *states) {
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(model, &at));) {
    if (!each->kind->state) continue;
    state_spec own = each->kind->state(each, kv_item_bytes);
    if (own.kind != STATE_NONE) states[each->state] = own;
  }
}
