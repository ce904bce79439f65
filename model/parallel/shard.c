#include "model/parallel/shard.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "model/weights/slice.h"

enum { ROUND_SIZE = 64 };  // Kernels are fastest on multiples of this.

typedef struct {
  model_description base;
  int rank;
  int ranks;
  ARRAY(matrix *) matrices;
  ARRAY(vector *) vectors;
  vector *sinks;  // [layers]
} shard;

// Part `index` of `count` items that are dealt out in whole units. The last takes the remainder.
static index_range deal(int count, int unit, int index, int parts) {
  int first = (int)((int64_t)(count / unit) * index / parts) * unit;
  int end = (int)((int64_t)(count / unit) * (index + 1) / parts) * unit;
  return (index_range){first, (index + 1 == parts ? count : end) - first};
}

// The rank's part, of a round size where there is enough for all.
static index_range deal_round(const shard *self, int count, int unit) {
  int round = unit;
  while (round % ROUND_SIZE) round += unit;
  return deal(count, count / round >= self->ranks ? round : unit, self->rank, self->ranks);
}

static index_range scaled(index_range range, int factor) {
  return (index_range){range.first * factor, range.count * factor};
}

// Puts a slice of a matrix in its place.
static void cut(shard *self, matrix **weights, slice_bounds bounds) {
  if (!*weights) return;
  *weights = slice_create(*weights, bounds);
  ARRAY_PUSH(&self->matrices, *weights);
}

typedef struct {
  index_range queries;  // empty: the rank is one too many
  index_range keys;
} head_share;

static head_share deal_heads(const attention_block *block, int rank, int ranks) {
  int group = block->heads / block->kv_heads;
  if (ranks <= block->kv_heads) {
    index_range keys = deal(block->kv_heads, 1, rank, ranks);
    return (head_share){scaled(keys, group), keys};
  }
  for (int key = 0;; key++) {
    index_range holders = deal(ranks, 1, key, block->kv_heads);
    if (rank >= holders.first + holders.count) continue;
    index_range queries = deal(group, 1, rank - holders.first, holders.count);
    return (head_share){{key * group + queries.first, queries.count}, {key, 1}};
  }
}

static bool heads_divide(const attention_block *block, int ranks) {
  int unit = slice_column_unit(block->output);
  for (int rank = 0; rank < ranks; rank++) {
    index_range columns = scaled(deal_heads(block, rank, ranks).queries, block->head_size);
    if (!columns.count || columns.first % unit) return false;
  }
  return true;
}

static void share_attention(shard *self, attention_block *block, vector *sinks) {
  block->split = heads_divide(block, self->ranks);
  head_share own = block->split ? deal_heads(block, self->rank, self->ranks) : (head_share){0};
  index_range queries = scaled(own.queries, block->head_size);
  index_range keys = scaled(own.keys, block->head_size);
  cut(self, &block->qkv, (slice_bounds){.rows = {queries, keys, keys}});
  cut(self, &block->output, (slice_bounds){.columns = queries});
  if (!block->split) return;
  block->heads = own.queries.count;
  block->kv_heads = own.keys.count;
  if (!block->sinks) return;
  *sinks = (vector){.length = block->heads, .values = block->sinks->values + own.queries.first};
  block->sinks = sinks;
  ARRAY_PUSH(&self->vectors, sinks);
}

static void share_dense(shard *self, feed_forward_block *block) {
  int unit = slice_column_unit(block->down);
  block->split = block->down->columns / unit >= self->ranks;
  index_range own = {0};
  if (block->split) own = deal_round(self, block->down->columns, unit);
  cut(self, &block->gate_up, (slice_bounds){.rows = {own, own}});
  cut(self, &block->down, (slice_bounds){.columns = own});
}

static void share_experts(shard *self, feed_forward_block *block, router_block *router) {
  block->split = block->down->bank >= self->ranks;
  if (block->split) router->held = deal(block->down->bank, 1, self->rank, self->ranks);
  cut(self, &router->scores, (slice_bounds){0});
  cut(self, &block->gate_up, (slice_bounds){.bank_range = router->held});
  cut(self, &block->down, (slice_bounds){.bank_range = router->held});
}

static void share_tokens(shard *self) {
  model_description *model = &self->base;
  index_range own = deal_round(self, model->vocabulary, 1);
  bool tied = model->head == model->embedding;
  model->first_token = own.first;
  cut(self, &model->embedding, (slice_bounds){.rows = {own}});
  if (tied) {
    model->head = model->embedding;
  } else {
    cut(self, &model->head, (slice_bounds){.rows = {own}});
  }
}

status shard_create(const model_description *whole, int rank, int ranks, model_description **out) {
  if (ranks > whole->vocabulary) {
    return failure(STATUS_INVALID_ARGUMENT, "%d ranks are more than the model's %d tokens", ranks,
                   whole->vocabulary);
  }
  shard *self = NEW(shard);
  *self = (shard){*whole, rank, ranks, .sinks = NEW_ARRAY(vector, whole->layer_count)};
  model_description *model = *out = &self->base;
  model->layers = duplicate(whole->layers, whole->layer_count * sizeof *whole->layers);
  ARRAY_APPEND(&self->vectors, whole->vectors, whole->vector_count);
  share_tokens(self);
  for (int i = 0; i < model->layer_count; i++) {
    layer_description *layer = &model->layers[i];
    share_attention(self, &layer->attention, &self->sinks[i]);
    if (layer->dense.down) share_dense(self, &layer->dense);
    if (layer->experts.down) share_experts(self, &layer->experts, &layer->router);
  }
  model->vectors = self->vectors.items;
  model->vector_count = (int)self->vectors.count;
  model->matrices = self->matrices.items;
  model->matrix_count = (int)self->matrices.count;
  return ok();
}

void shard_destroy(model_description *share) {
  if (!share) return;
  for (int i = 0; i < share->matrix_count; i++) slice_destroy(share->matrices[i]);
  free(share->matrices);
  free(share->vectors);
  free(share->layers);
  free(((shard *)share)->sinks);
  free(share);
}

size_t shard_bytes(const model_description *share) {
  size_t total = 0;
  for (int i = 0; i < share->vector_count; i++) total += share->vectors[i]->length * sizeof(float);
  for (int i = 0; i < share->matrix_count; i++) {
    const matrix *weights = share->matrices[i];
    for (int p = 0; p < weights->part_count; p++) {
      size_t row_bytes = encoding_row_bytes(&weights->parts[p].encoding, weights->columns);
      if (weights->bias) row_bytes += sizeof(float);
      total += row_bytes * weights->parts[p].rows * weights->bank;
    }
  }
  return total;
}
