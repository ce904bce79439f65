#include "model/blocks/attention.h"

#include "model/parallel/rank_comm.h"

void add_qk_norm(attention_block *self, vector *query_weights, vector *key_weights) {
  const attention_spec *spec = &self->spec;
  self->qk_norm = (qk_norm_spec){
      {query_weights, key_weights},
      {1.0F / (float)(spec->heads * spec->head_size),
       1.0F / (float)(spec->kv_heads * spec->head_size)},
  };
}

static block_matrices list_matrices(const layer_block *base) {
  const attention_block *self = (const attention_block *)base;
  return (block_matrices){{{"attention", "q, k and v", .weights = self->qkv},
                           {"attention", "attention output", .weights = self->output},
                           {"attention", "attention gate", .weights = self->gate}}};
}

static state_spec state(const layer_block *base, size_t kv_item_bytes) {
  const attention_spec *spec = &((const attention_block *)base)->spec;
  if (spec->shares_kv) return (state_spec){.kind = STATE_NONE};
  return (state_spec){STATE_PAGED, spec->window, attention_page_bytes(spec, kv_item_bytes)};
}

// ---- Ranks take whole heads. A KV head repeats where ranks outnumber them.

typedef struct {
  index_range queries;  // empty if there are too many ranks for each to get a head
  index_range keys;
} head_share;

static head_share deal_heads(const attention_spec *spec, int rank, int ranks) {
  int group = spec->heads / spec->kv_heads;
  if (ranks <= spec->kv_heads) {
    index_range keys = deal_range(spec->kv_heads, 1, rank, ranks);
    return (head_share){scale_range(keys, group), keys};
  }
  for (int key = 0;; key++) {
    index_range holders = deal_range(ranks, 1, key, spec->kv_heads);
    if (rank >= holders.first + holders.count) continue;
    index_range queries = deal_range(group, 1, rank - holders.first, holders.count);
    return (head_share){{key * group + queries.first, queries.count}, {key, 1}};
  }
}

static bool heads_divide(const attention_block *self, int ranks) {
  int unit = slice_column_unit(self->output);
  for (int rank = 0; rank < ranks; rank++) {
    index_range columns =
        scale_range(deal_heads(&self->spec, rank, ranks).queries, self->spec.head_size);
    if (!columns.count || columns.first % unit) return false;
  }
  return true;
}

// A block that shares KV must hold the same KV heads as the block that stores them. So where only
// one of the two could be split, `sharder_agree` leaves both whole.
static void shard(layer_block *base, sharder *cutter) {
  attention_block *self = (attention_block *)base;
  attention_spec *spec = &self->spec;
  base->split = sharder_agree(cutter, base->state, heads_divide(self, cutter->ranks));
  head_share own = base->split ? deal_heads(spec, cutter->rank, cutter->ranks) : (head_share){0};
  index_range queries = scale_range(own.queries, spec->head_size);
  index_range keys = scale_range(own.keys, spec->head_size);
  sharder_cut(cutter, &self->qkv, (slice_bounds){.rows = {queries, keys, keys}});
  sharder_cut(cutter, &self->gate, (slice_bounds){.rows = {queries}});
  sharder_cut(cutter, &self->output, (slice_bounds){.columns = queries});
  if (!base->split) return;
  sharder_cut_vector(cutter, &self->qk_norm.weights[0], queries);
  sharder_cut_vector(cutter, &self->qk_norm.weights[1], keys);
  bool repeats_keys = own.queries.first % (spec->heads / spec->kv_heads);
  if (repeats_keys) self->qk_norm.shares[1] = 0;
  spec->heads = own.queries.count;
  spec->kv_heads = own.keys.count;
  sharder_cut_vector(cutter, &spec->sinks, own.queries);
}

static void normalize_over_heads(const attention_block *self, pass *p, float *qkv) {
  qk_norm_op op = {p->rows,
                   self->qkv->rows,
                   &self->qk_norm,
                   p->model->epsilon,
                   qkv,
                   pass_scratch(p, sizeof(float[QK_PARTS])),
                   .measures = true};
  if (self->base.split) {
    pass_record(p, op_qk_norm(op));
    rank_comm_add_up(p, op.mean_squares, (size_t)p->rows * QK_PARTS);
    op.measures = false;
  }
  op.scales = true;
  pass_record(p, op_qk_norm(op));
}

operand *attention_attend(const attention_block *self, pass *p, float *qkv, bool stores_only) {
  const placed_state *cache = &p->shared->states[self->base.state];
  if (self->qk_norm.weights[0]) normalize_over_heads(self, p, qkv);
  operand *attended = pass_operands(p, (size_t)self->spec.heads * self->spec.head_size);
  pass_record(p, op_attend((attend_op){
                     .batch = p->work,
                     .spec = &self->spec,
                     .epsilon = p->model->epsilon,
                     .pool = cache->pool,
                     .qkv = qkv,
                     .cache = cache->memory,
                     .output = attended,
                     .fp8_cache = p->shared->fp8_cache,
                     .stores_only = stores_only,
                 }));
  return attended;
}

void attention_store(const attention_block *self, pass *p, const operand *input) {
  arena *scratch = &p->shared->arenas[ARENA_SCRATCH];
  size_t used_bytes = scratch->used_bytes;
  attention_attend(self, p, pass_multiply(p, self->qkv, input), true);
  scratch->used_bytes = used_bytes;
}

add_norm_branch attention_apply(const attention_block *self, pass *p, const operand *input) {
  float *qkv = pass_multiply(p, self->qkv, input);
  const float *gates = self->gate ? pass_multiply(p, self->gate, input) : NULL;
  operand *attended = attention_attend(self, p, qkv, false);
  if (gates) {
    pass_record(
        p, op_sigmoid_gate((sigmoid_gate_op){p->rows, self->gate->rows, attended, .gates = gates}));
  }
  return pass_project_out(p, self->output, attended);
}

static add_norm_branch run(const layer_block *base, pass *p) {
  return attention_apply((const attention_block *)base, p, pass_block_input(p, base));
}

// From 64 up, E4M3's values are 8 or more apart, so a bias that large drowns out what a token adds
// to it. No scale would help, as the error is relative.
enum { FP8_BIAS_LIMIT = 64 };

status attention_check_fp8_cache(const model_description *model) {
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(model, &at));) {
    const attention_block *self = (const attention_block *)each;
    if (each->kind != &attention_kind || !self->qkv->bias) continue;
    for (int row = self->spec.heads * self->spec.head_size; row < self->qkv->rows; row++) {
      if (fabsf(self->qkv->bias[row]) < FP8_BIAS_LIMIT) continue;
      return failure(STATUS_INVALID_ARGUMENT,
                     "--kv fp8 is too coarse for this model: layer %d adds a bias of %.0f to its "
                     "keys or values. Use --kv full",
                     at.layer, self->qkv->bias[row]);
    }
  }
  return ok();
}

const block_kind attention_kind = {sizeof(attention_block), list_matrices, state, shard, run};
