#include "model/ops/access.h"

#include <assert.h>

#include "collectives/collectives.h"

typedef struct {
  access_list list;
  size_t operand_bytes;
} lister;

static void add(lister *self, access_mode mode, const void *start, size_t size_bytes) {
  if (!start || !size_bytes) return;
  assert(self->list.count < ACCESS_LIMIT);
  self->list.items[self->list.count++] = (memory_access){(uintptr_t)start, size_bytes, mode};
}

static void add_rows(lister *self, access_mode mode, const batch *work) {
  add(self, mode, work->tokens, work->token_count * sizeof(batch_token));
}

static size_t route_bytes(const route_op *op) {
  return op->routing ? sizeof(float) * op->rows * op->routing->top_k : 0;
}

static void list_prepare(lister *self, const prepare_op *op) {
  add(self, ACCESS_READ, op->cursors, 1);
  add_rows(self, ACCESS_WRITE, op->batch);
  add(self, ACCESS_WRITE, op->batch->outputs, op->batch->output_count * sizeof(batch_output));
}

static void list_embed(lister *self, const embed_op *op) {
  add_rows(self, ACCESS_READ, op->batch);
  add(self, ACCESS_WRITE, op->hidden, sizeof(float) * op->batch->token_count * op->table->columns);
}

static void list_add_norm(lister *self, const add_norm_op *op) {
  size_t count = (size_t)op->rows * op->width;
  bool adds = false;
  for (int i = 0; i < ADD_NORM_BRANCHES; i++) {
    const add_norm_branch *branch = &op->branches[i];
    adds |= branch->sums != NULL;
    add(self, ACCESS_READ, branch->sums, sizeof(float) * count * branch->addends);
    add(self, ACCESS_READ, branch->weights, sizeof(float) * op->rows * branch->addends);
  }
  add(self, adds ? ACCESS_WRITE : ACCESS_READ, op->hidden, sizeof(float) * count);
  for (int i = 0; i < ADD_NORM_OUTPUTS; i++) {
    add(self, ACCESS_WRITE, op->outputs[i].values, self->operand_bytes * count);
  }
}

static void list_route(lister *self, const route_op *op) {
  add(self, ACCESS_READ, op->scores, sizeof(float) * op->rows * op->routing->experts);
  add(self, ACCESS_WRITE, op->experts, route_bytes(op));
  add(self, ACCESS_WRITE, op->weights, route_bytes(op));
}

static void list_linear(lister *self, const linear_op *op) {
  const matrix *weights = op->matrix;
  bool gated = weights->gate.kind != GATE_NONE;
  size_t output_rows = (size_t)op->rows * linear_fan_out(op);
  size_t input_rows = linear_activates(op) ? (size_t)op->rows : output_rows;
  add(self, ACCESS_READ, op->input, self->operand_bytes * input_rows * weights->columns);
  add(self, ACCESS_READ, op->routes.experts, route_bytes(&op->routes));
  size_t item_bytes = linear_activates(op) ? self->operand_bytes : sizeof(float);
  add(self, ACCESS_WRITE, op->output, output_rows * item_bytes * (weights->rows >> gated));
}

static void list_combine_experts(lister *self, const combine_experts_op *op) {
  add(self, ACCESS_READ, op->routes.experts, route_bytes(&op->routes));
  add(self, ACCESS_READ, op->routes.weights, route_bytes(&op->routes));
  add(self, ACCESS_READ, op->sums, route_bytes(&op->routes) * op->width);
  add(self, ACCESS_WRITE, op->output, sizeof(float) * op->routes.rows * op->width);
}

static void list_qk_norm(lister *self, const qk_norm_op *op) {
  add(self, op->scales ? ACCESS_WRITE : ACCESS_READ, op->qkv, sizeof(float) * op->rows * op->width);
  add(self, op->measures ? ACCESS_WRITE : ACCESS_READ, op->mean_squares,
      sizeof(float) * op->rows * QK_PARTS);
}

static void list_attend(lister *self, const attend_op *op) {
  const attention_spec *spec = op->spec;
  size_t rows = op->batch->token_count;
  add_rows(self, ACCESS_READ_EARLY, op->batch);
  add(self, ACCESS_READ_EARLY, op->cache, 1);
  if (!spec->shares_kv) add(self, ACCESS_WRITE, op->cache, 1);
  add(self, ACCESS_READ, op->qkv, sizeof(float) * rows * attention_input_width(spec));
  add(self, ACCESS_WRITE, op->output, self->operand_bytes * rows * spec->heads * spec->head_size);
}

static void add_columns(lister *self, const latent_layer *layer, column_range range, int width) {
  add(self, ACCESS_READ, range.first,
      sizeof(float) * ((layer->batch->token_count - 1L) * range.stride + width));
}

static void add_chosen(lister *self, access_mode mode, const latent_layer *layer,
                       chosen_tokens chosen) {
  size_t count_bytes = sizeof(int32_t) * layer->batch->token_count;
  add(self, mode, chosen.places, count_bytes * layer->spec->indexer.top_k);
  add(self, mode, chosen.counts, count_bytes);
}

// The bytes of one rank's candidates, and of one rank's absorbed queries.
static size_t candidate_bytes(const latent_layer *layer) {
  return sizeof(index_candidate) * layer->batch->token_count * layer->spec->indexer.top_k;
}

static size_t absorbed_bytes(const lister *self, const latent_layer *layer) {
  return self->operand_bytes * layer->batch->token_count * layer->spec->head_places *
         latent_key_size(layer->spec);
}

static void add_results(lister *self, access_mode mode, const latent_layer *layer,
                        const void *results) {
  const latent_spec *spec = layer->spec;
  add(self, mode, results,
      latent_result_bytes(spec->latent_size, self->operand_bytes) * spec->ranks *
          layer->batch->token_count * spec->head_places);
}

static void list_latent_store(lister *self, const latent_store_op *op) {
  const latent_layer *layer = &op->layer;
  add_rows(self, ACCESS_READ_EARLY, layer->batch);
  add_columns(self, layer, op->low_rank, layer->spec->query_rank);
  add_columns(self, layer, op->keys, latent_key_size(layer->spec));
  add_columns(self, layer, op->index_key, layer->spec->indexer.size);
  add(self, ACCESS_WRITE, layer->cache, 1);
  add(self, ACCESS_WRITE, op->normalized,
      self->operand_bytes * layer->batch->token_count * layer->spec->query_rank);
}

static void list_latent_index(lister *self, const latent_index_op *op) {
  const latent_layer *layer = &op->layer;
  const indexer_spec *indexer = &layer->spec->indexer;
  add_rows(self, ACCESS_READ_EARLY, layer->batch);
  add(self, ACCESS_READ_EARLY, layer->cache, 1);
  add_columns(self, layer, op->queries, indexer->heads * indexer->size);
  add_columns(self, layer, op->weights, indexer->heads);
  add(self, ACCESS_WRITE, op->candidates, candidate_bytes(layer));
  add_chosen(self, ACCESS_WRITE, layer, op->chosen);
}

static void list_latent_absorb(lister *self, const latent_absorb_op *op) {
  const latent_spec *spec = op->layer.spec;
  add_rows(self, ACCESS_READ_EARLY, op->layer.batch);
  add_columns(self, &op->layer, op->queries, spec->heads * (spec->plain_size + spec->rope.size));
  add(self, ACCESS_WRITE, op->absorbed, absorbed_bytes(self, &op->layer));
}

static void list_latent_choose(lister *self, const latent_choose_op *op) {
  const latent_layer *layer = &op->layer;
  add_rows(self, ACCESS_READ_EARLY, layer->batch);
  add(self, ACCESS_READ, op->candidates,
      (layer->spec->ranks - 1) * op->rank_bytes + candidate_bytes(layer));
  add_chosen(self, ACCESS_WRITE, layer, op->chosen);
}

static void list_latent_attend(lister *self, const latent_attend_op *op) {
  const latent_layer *layer = &op->layer;
  add_rows(self, ACCESS_READ_EARLY, layer->batch);
  add(self, ACCESS_READ_EARLY, layer->cache, 1);
  add(self, ACCESS_READ, op->absorbed,
      (layer->spec->ranks - 1) * op->rank_bytes + absorbed_bytes(self, layer));
  add_chosen(self, ACCESS_READ, layer, op->chosen);
  add_results(self, ACCESS_WRITE, layer, op->results);
}

static void list_latent_expand(lister *self, const latent_expand_op *op) {
  const batch *work = op->layer.batch;
  add_rows(self, ACCESS_READ_EARLY, work);
  add_results(self, ACCESS_READ, &op->layer, op->results);
  add(self, ACCESS_WRITE, op->output, self->operand_bytes * work->token_count * op->value_up->rows);
}

// The block's states lie scattered over pages that no other operation touches, so its spec stands
// for them.
static void list_delta_net(lister *self, const delta_net_op *op) {
  const delta_net_spec *spec = op->spec;
  size_t rows = op->batch->token_count;
  add_rows(self, ACCESS_READ_EARLY, op->batch);
  add(self, ACCESS_READ_EARLY, spec, 1);
  add(self, ACCESS_WRITE, spec, 1);
  add(self, ACCESS_READ, op->projections, sizeof(float) * rows * delta_input_width(spec));
  add(self, ACCESS_READ, op->gates, sizeof(float) * rows * 2 * spec->value_heads);
  add(self, ACCESS_WRITE, op->output,
      self->operand_bytes * rows * spec->value_heads * spec->value_size);
}

static void list_sigmoid_gate(lister *self, const sigmoid_gate_op *op) {
  size_t count = (size_t)op->rows * op->width;
  add(self, ACCESS_READ, op->gates, sizeof(float) * count);
  if (op->weights) {
    add(self, ACCESS_READ, op->input, self->operand_bytes * op->rows * op->weights->length);
  }
  add(self, ACCESS_WRITE, op->values, self->operand_bytes * count);
}

static void list_activate(lister *self, const activate_op *op) {
  size_t count = (size_t)op->rows * op->width;
  add(self, ACCESS_READ, op->sums, sizeof(float) * count);
  add(self, ACCESS_READ, op->ups, sizeof(float) * ((op->rows - 1L) * op->up_stride + op->width));
  add(self, ACCESS_WRITE, op->output, self->operand_bytes * count);
}

static void list_copy_rows(lister *self, const copy_rows_op *op) {
  add(self, ACCESS_READ, op->from, op->row_bytes * (op->scatters ? op->rows : op->other_rows));
  add(self, ACCESS_WRITE, op->to, op->row_bytes * (op->scatters ? op->other_rows : op->rows));
}

static void add_logits(lister *self, const sample_op *op, size_t width) {
  add(self, ACCESS_READ_EARLY, op->outputs, op->rows * sizeof(batch_output));
  add(self, ACCESS_READ, op->slots.cursors, 1);
  add(self, ACCESS_READ, op->slots.token_counts, 1);
  add(self, ACCESS_WRITE, op->sums, sizeof(float) * op->rows * width);
  add(self, ACCESS_WRITE, op->results, 1);
}

static void list_refine(lister *self, const refine_op *op) {
  add_logits(self, &op->sample, op->head_rows);
  add(self, ACCESS_READ, op->input, self->operand_bytes * op->sample.rows * op->head->columns);
}

static void list_sample(lister *self, const sample_op *op) {
  add_logits(self, op, op->vocabulary);
}

static void list_sharded_sample(lister *self, const sharded_sample_op *op) {
  add_logits(self, &op->sample, op->tokens.count);
  add(self, ACCESS_WRITE, op->maxima, 1);
  add(self, ACCESS_WRITE, op->draws, 1);
  add(self, ACCESS_WRITE, op->weights, 1);
  add(self, ACCESS_WRITE, op->cuts, 1);
}

static void list_commit(lister *self, const commit_op *op) {
  add_rows(self, ACCESS_READ, op->batch);
  add(self, ACCESS_WRITE, op->slots.cursors, 1);
  add(self, ACCESS_WRITE, op->slots.token_counts, 1);
  add(self, ACCESS_WRITE, op->results, 1);
}

static void add_sink(lister *self, access_mode mode, const draft_sink *sink) {
  add_rows(self, ACCESS_READ, sink->batch);
  add(self, mode, sink->slots.cursors, 1);
  add(self, mode, sink->results, 1);
}

static void list_lookup(lister *self, const lookup_op *op) {
  add_sink(self, ACCESS_WRITE, &op->sink);
  add(self, ACCESS_WRITE, op->pages, 1);
}

static void list_draft_rows(lister *self, const draft_rows_op *op) {
  add_sink(self, ACCESS_READ, &op->sink);
  add(self, ACCESS_WRITE, op->tokens, sizeof(batch_token) * op->sequence_count * op->rows_each);
  add(self, ACCESS_WRITE, op->query_blocks, 1);
  add(self, ACCESS_WRITE, op->last_rows, 1);
}

static void list_shift_rows(lister *self, const shift_rows_op *op) {
  add_sink(self, ACCESS_READ, &op->sink);
  add(self, ACCESS_WRITE, op->tokens, sizeof(batch_token) * op->sink.batch->token_count);
}

static void add_floats_or_operands(lister *self, float *floats, operand *operands, size_t count) {
  add(self, ACCESS_WRITE, floats, sizeof(float) * count);
  add(self, ACCESS_WRITE, operands, self->operand_bytes * count);
}

static void list_gather(lister *self, const gather_op *op) {
  for (const gather_part *part = op->parts; part < op->parts + GATHER_PARTS; part++) {
    add(self, ACCESS_READ, part->from, sizeof(float) * part->from_rows * op->width);
    add(self, ACCESS_READ, part->pick, 1);
  }
  add_floats_or_operands(self, op->floats, op->operands, (size_t)op->rows * op->stride);
}

static void add_output(lister *self, const row_output *to) {
  add_floats_or_operands(self, to->floats, to->operands, (to->rows - 1L) * to->stride + to->width);
}

static void list_cut_patches(lister *self, const cut_patches_op *op) {
  add_output(self, &op->to);
}

static void list_add_positions(lister *self, const add_positions_op *op) {
  add_output(self, &op->to);
}

static void list_clamp(lister *self, const clamp_op *op) {
  size_t count = (size_t)op->to.rows * op->to.width;
  add(self, ACCESS_READ, op->floats, sizeof(float) * count);
  add(self, ACCESS_READ, op->operands, self->operand_bytes * count);
  add_output(self, &op->to);
}

static void list_pool(lister *self, const pool_op *op) {
  add(self, ACCESS_READ, op->from, sizeof(float) * op->to.rows * op->count * op->to.width);
  add_output(self, &op->to);
}

static void list_embed_images(lister *self, const embed_images_op *op) {
  add(self, ACCESS_READ, op->tokens, sizeof(batch_token) * op->to.rows);
  add_output(self, &op->to);
}

static void list_layer_norm(lister *self, const layer_norm_op *op) {
  add(self, ACCESS_READ, op->from, sizeof(float) * op->to.rows * op->to.width);
  add_output(self, &op->to);
}

static void list_mix_rows(lister *self, const mix_rows_op *op) {
  add(self, ACCESS_READ, op->from, sizeof(float) * op->rows * op->width);
  add(self, ACCESS_READ, op->own, sizeof(float) * op->rows * op->own_stride);
  add_floats_or_operands(self, op->floats, op->operands, (size_t)op->rows * op->width);
}

static void list_find_floors(lister *self, const find_floors_op *op) {
  add(self, ACCESS_READ, op->sums, sizeof(float) * op->rows * op->width);
  add(self, ACCESS_WRITE, op->floors, sizeof(float) * op->rows);
}

static void list_choose_draft(lister *self, const choose_draft_op *op) {
  size_t sequences = op->sequence_count;
  add_sink(self, ACCESS_WRITE, &op->sink);
  add(self, ACCESS_READ, op->sink.slots.token_counts, 1);
  add(self, ACCESS_READ, op->sums, sizeof(float) * sequences * op->rows_each * op->width);
  add(self, ACCESS_READ, op->floors, sizeof(float) * sequences * op->rows_each);
  add(self, ACCESS_READ, op->cluster_sums,
      sizeof(float) * sequences * op->rows_each * op->cluster_count);
  add(self, ACCESS_READ, op->addends, sizeof(float) * sequences * op->width);
  add(self, ACCESS_WRITE, op->next_rows, sizeof(batch_token) * sequences);
}

static void list_all_reduce(lister *self, const all_reduce_op *op) {
  add(self, ACCESS_WRITE, op->values, sizeof(float) * op->count);
}

static void list_all_gather(lister *self, const all_gather_op *op) {
  add(self, ACCESS_WRITE, op->all, op->size_bytes * op->peers->ranks);
}

static void list_all_to_all(lister *self, const all_to_all_op *op) {
  add(self, ACCESS_READ, op->from, op->size_bytes * op->peers->ranks);
  add(self, ACCESS_WRITE, op->to, op->size_bytes * op->peers->ranks);
}

static void list_fill(lister *self, const fill_op *op) {
  add(self, ACCESS_WRITE, op->to, op->size_bytes);
}

static void list_copy(lister *self, const copy_op *op) {
  add(self, ACCESS_READ, op->from, op->size_bytes);
  add(self, ACCESS_WRITE, op->to, op->size_bytes);
}

access_list op_accesses(const any_op *op, size_t operand_bytes) {
  lister self = {.operand_bytes = operand_bytes};
#define LIST(KIND, name)           \
  case OP_##KIND:                  \
    list_##name(&self, &op->name); \
    break;
  switch (op->kind) { FOR_EACH_OP(LIST) }
  return self.list;
}
