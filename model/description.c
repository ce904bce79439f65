#include "model/description.h"

size_t matrix_bytes(const matrix *weights) {
  size_t total = weights->bias ? sizeof(float) * weights->rows : 0;
  for (const matrix_part *part = weights->parts; part < weights->parts + weights->part_count;
       part++) {
    total += encoding_row_bytes(&part->encoding, weights->columns) * part->rows;
  }
  return total * weights->bank;
}

size_t model_bytes(const model_description *model) {
  size_t total = 0;
  for (int i = 0; i < model->vector_count; i++) total += model->vectors[i]->length * sizeof(float);
  for (int i = 0; i < model->matrix_count; i++) total += matrix_bytes(model->matrices[i]);
  return total;
}

layer_block *next_block(const model_description *model, block_iterator *at) {
  for (; at->layer < model->layer_count; at->layer++, at->index = 0) {
    const layer_description *layer = &model->layers[at->layer];
    if (at->index < layer->block_count) return layer->blocks[at->index++];
  }
  return NULL;
}
