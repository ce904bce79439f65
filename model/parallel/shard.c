#include "model/parallel/shard.h"

#include "model/blocks/block.h"

typedef struct {
  model_description base;
  sharder cutter;
  ARRAY(vector *) vectors;  // the whole's, and the cutter's
} shard;

static void share_tokens(shard *self) {
  model_description *model = &self->base;
  index_range own = sharder_deal_round(&self->cutter, model->vocabulary, 1);
  bool tied = model->head == model->embedding;
  model->first_token = own.first;
  sharder_cut(&self->cutter, &model->per_layer.table, (slice_bounds){0});
  sharder_cut(&self->cutter, &model->per_layer.projection, (slice_bounds){0});
  sharder_cut(&self->cutter, &model->embedding, (slice_bounds){.rows = {own}});
  if (tied) {
    model->head = model->embedding;
  } else {
    sharder_cut(&self->cutter, &model->head, (slice_bounds){.rows = {own}});
  }
}

static layer_description *share_layers(const model_description *whole, sharder *cutter) {
  layer_description *layers = duplicate(whole->layers, whole->layer_count * sizeof *layers);
  for (layer_description *layer = layers; layer < layers + whole->layer_count; layer++) {
    for (layer_block **each = layer->blocks; each < layer->blocks + layer->block_count; each++) {
      *each = duplicate(*each, (*each)->kind->size_bytes);
      (*each)->kind->shard(*each, cutter);
    }
  }
  return layers;
}

status shard_create(const model_description *whole, int rank, int ranks, model_description **out) {
  if (ranks > whole->vocabulary) {
    return failure(STATUS_INVALID_ARGUMENT, "%d ranks are more than the model's %d tokens", ranks,
                   whole->vocabulary);
  }
  shard *self = NEW(shard);
  *self =
      (shard){*whole, .cutter = {rank, ranks, .whole_states = NEW_ARRAY(bool, whole->state_count)}};
  model_description *model = *out = &self->base;

  // A dry run finds the states that must stay whole.
  layers_destroy(share_layers(whole, &self->cutter), whole->layer_count);
  sharder_clear(&self->cutter);

  share_tokens(self);
  model->layers = share_layers(whole, &self->cutter);
  ARRAY_APPEND(&self->vectors, whole->vectors, whole->vector_count);
  ARRAY_APPEND(&self->vectors, self->cutter.vectors.items, self->cutter.vectors.count);
  model->vectors = self->vectors.items;
  model->vector_count = (int)self->vectors.count;
  model->matrices = self->cutter.matrices.items;
  model->matrix_count = (int)self->cutter.matrices.count;
  return ok();
}

void shard_destroy(model_description *share) {
  if (!share) return;
  shard *self = (shard *)share;
  sharder_clear(&self->cutter);
  layers_destroy(share->layers, share->layer_count);
  free(self->cutter.whole_states);
  free(self->vectors.items);
  free(self);
}
