#include "tools/gpu/lone_rank.h"

#include "model/blocks/latent.h"

static void count_call(collectives *peers, size_t size_bytes) {
  lone_rank *self = (lone_rank *)peers;
  self->calls++;
  self->traded_bytes += size_bytes;
}

static void skip_sum(collectives *self, float *values, size_t count, void *queue) {
  (void)values, (void)queue;
  count_call(self, count * sizeof *values);
}

static void skip_sum_bf16(collectives *self, uint16_t *values, size_t count, void *queue) {
  (void)values, (void)queue;
  count_call(self, count * sizeof *values);
}

static void skip_gather(collectives *self, void *all, size_t size_bytes, void *queue) {
  (void)all, (void)queue;
  count_call(self, size_bytes);
}

static void skip_exchange(collectives *self, const void *from, void *to, size_t size_bytes,
                          void *queue) {
  (void)from, (void)to, (void)queue;
  count_call(self, size_bytes * self->ranks);
}

static void skip_interrupt(collectives *self) {
  (void)self;
}

lone_rank lone_rank_of(int rank, int ranks) {
  static const collectives_kind left_out = {.sum = skip_sum,
                                            .sum_bf16 = skip_sum_bf16,
                                            .gather = skip_gather,
                                            .exchange = skip_exchange,
                                            .interrupt = skip_interrupt};
  return (lone_rank){.peers = {.kind = &left_out, .rank = rank, .ranks = ranks}};
}

// Returns this rank's part of a gathered buffer, and zeroes the stride, so it stands for all parts.
static const void *own_part(const void *all, size_t *rank_bytes, latent_layer layer) {
  const char *own = (const char *)all + layer.spec->rank * *rank_bytes;
  *rank_bytes = 0;
  return own;
}

const any_op *lone_rank_stand_in(const any_op *ops, int count) {
  static op_list changed;
  const void *results = NULL;
  changed.count = 0;
  ARRAY_APPEND(&changed, ops, count);
  for (any_op *op = changed.items; op < changed.items + count; op++) {
    if (op->kind == OP_LATENT_CHOOSE) {
      latent_choose_op *own = &op->latent_choose;
      own->candidates = own_part(own->candidates, &own->rank_bytes, own->layer);
    } else if (op->kind == OP_LATENT_ATTEND) {
      latent_attend_op *own = &op->latent_attend;
      own->absorbed = own_part(own->absorbed, &own->rank_bytes, own->layer);
      results = own->results;
    } else if (op->kind == OP_LATENT_EXPAND) {
      op->latent_expand.results = results;
    }
  }
  return changed.items;
}

void repeat_last_layer(model_description *model, int layer_count) {
  layer_description *layers = NEW_ARRAY(layer_description, layer_count);
  for (int i = 0; i < layer_count; i++) {
    layers[i] = model->layers[i < model->layer_count ? i : model->layer_count - 1];
    for (int b = 0; i >= model->layer_count && b < layers[i].block_count; b++) {
      layer_block *copy = duplicate(layers[i].blocks[b], layers[i].blocks[b]->kind->size_bytes);
      layers[i].blocks[b] = copy;
      if (copy->kind->state) copy->state = model->state_count++;
      if (copy->kind == &latent_kind) ((latent_block *)copy)->indexer_state = copy->state;
    }
  }
  model->layers = layers;
  model->layer_count = layer_count;
}
