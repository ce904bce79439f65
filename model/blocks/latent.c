#include "model/blocks/latent.h"

#include "base/numbers.h"
#include "model/parallel/rank_comm.h"

static block_matrices list_matrices(const layer_block *base) {
  const latent_block *self = (const latent_block *)base;
  return (block_matrices){{
      {"attention", "low-rank query and latent", .weights = self->down},
      {"attention", "queries", .weights = self->queries},
      {"attention", .weights = self->key_up},
      {"attention", .weights = self->value_up},
      {"attention", "attention output", .weights = self->output},
      {"attention", "indexer's head weights", .weights = self->index_weights},
  }};
}

static state_spec state(const layer_block *base, size_t kv_item_bytes) {
  const latent_spec *spec = &((const latent_block *)base)->spec;
  return (state_spec){STATE_PAGED, .unit_bytes = kv_item_bytes * latent_page_slots(spec->ranks) *
                                                 latent_entry_size(spec)};
}

// ---- Ranks take whole heads of the weights, and some tokens of each page of the cache.

// The fewest heads at which the output's columns can be cut.
static int head_unit(const latent_block *self) {
  int heads = 1, columns = slice_column_unit(self->output);
  while (heads * self->spec.value_size % columns) heads++;
  return heads;
}

// An indexer's choice lists places in one rank's cache. So the blocks that share a choice are split
// only if all of them can be.
static void shard(layer_block *base, sharder *cutter) {
  latent_block *self = (latent_block *)base;
  latent_spec *spec = &self->spec;
  int unit = head_unit(self);
  base->split = sharder_agree(cutter, self->indexer_state, spec->heads / unit >= cutter->ranks);
  index_range own = {0};
  if (base->split) {
    own = deal_range(spec->heads, unit, cutter->rank, cutter->ranks);
    spec->head_places = 0;
    for (int rank = 0; rank < cutter->ranks; rank++) {
      int heads = deal_range(spec->heads, unit, rank, cutter->ranks).count;
      spec->head_places = MAX(spec->head_places, heads);
    }
    spec->heads = own.count;
    spec->rank = cutter->rank;
    spec->ranks = cutter->ranks;
  }
  index_range values = scale_range(own, spec->value_size);
  sharder_cut(cutter, &self->down, (slice_bounds){0});
  sharder_cut(cutter, &self->index_weights, (slice_bounds){0});
  sharder_cut(cutter, &self->queries,
              (slice_bounds){.rows = {scale_range(own, spec->plain_size + spec->rope.size)}});
  sharder_cut(cutter, &self->key_up, (slice_bounds){.rows = {scale_range(own, spec->latent_size)}});
  sharder_cut(cutter, &self->value_up, (slice_bounds){.rows = {values}});
  sharder_cut(cutter, &self->output, (slice_bounds){.columns = values});
}

// ---- Operations

static latent_layer layer_of(const latent_block *self, const pass *p) {
  const placed_state *cache = &p->shared->states[self->base.state];
  return (latent_layer){p->work, &self->spec, cache->pool, cache->memory};
}

// The columns of a product's output that come from one part of its matrix, if there is such a part.
static column_range part_columns(const matrix *weights, const float *output, int part) {
  if (part >= weights->part_count) return (column_range){0};
  for (int i = 0; i < part; i++) output += weights->parts[i].rows;
  return (column_range){output, weights->rows};
}

// Returns the input of the queries' product.
static const operand *store(const latent_block *self, pass *p, const operand *input) {
  const float *sums = pass_multiply(p, self->down, input);
  int keys = self->spec.query_rank ? 1 : 0;
  latent_store_op op = {layer_of(self, p), .keys = part_columns(self->down, sums, keys),
                        .index_key = part_columns(self->down, sums, keys + 1)};
  if (self->spec.query_rank) {
    op.low_rank = part_columns(self->down, sums, 0);
    input = op.normalized = pass_operands(p, self->spec.query_rank);
  }
  pass_record(p, op_latent_store(op));
  return input;
}

void latent_store(const latent_block *self, pass *p, const operand *input) {
  arena *scratch = &p->shared->arenas[ARENA_SCRATCH];
  size_t used_bytes = scratch->used_bytes;
  store(self, p, input);
  scratch->used_bytes = used_bytes;
}

// The buffers for the indexer's choice. They last for the step, as later blocks may reuse it.
static chosen_tokens choice_of(const latent_spec *spec, pass *p) {
  if (!spec->indexer.top_k) return (chosen_tokens){0};
  if (!p->chosen.places) {
    p->chosen.places = pass_take_for_step(p, sizeof(int32_t) * p->rows * spec->indexer.top_k);
    p->chosen.counts = pass_take_for_step(p, sizeof(int32_t) * p->rows);
  }
  return p->chosen;
}

// The buffer that ranks exchange before they attend. Each rank's part holds its absorbed queries
// and then its indexer's candidates, so one all-gather moves both.
typedef struct {
  uint8_t *all;
  size_t rank_bytes;
  size_t query_bytes;
} offers;

static offers take_offers(const latent_spec *spec, pass *p) {
  enum { ALIGNMENT_BYTES = 16 };
  size_t rows = p->rows;
  offers result = {.query_bytes = ROUND_UP(
                       p->shared->operand_bytes * rows * spec->head_places * latent_key_size(spec),
                       ALIGNMENT_BYTES)};
  size_t candidates = spec->indexer.heads && spec->ranks > 1 ? rows * spec->indexer.top_k : 0;
  result.rank_bytes =
      result.query_bytes + ROUND_UP(candidates * sizeof(index_candidate), ALIGNMENT_BYTES);
  result.all = arena_take(&p->shared->arenas[ARENA_SCRATCH], spec->ranks * result.rank_bytes);
  return result;
}

static index_candidate *candidates_of(offers from, int rank) {
  return (index_candidate *)(from.all + rank * from.rank_bytes + from.query_bytes);
}

static void offer_queries(const latent_block *self, pass *p, const operand *input, offers to) {
  const latent_spec *spec = &self->spec;
  const operand *query_input = store(self, p, input);
  const float *queries = pass_multiply(p, self->queries, query_input);
  if (spec->indexer.heads) {
    latent_index_op op = {layer_of(self, p), p->model->context,
                          .queries = part_columns(self->queries, queries, 1)};
    op.weights = part_columns(self->index_weights, pass_multiply(p, self->index_weights, input), 0);
    if (spec->ranks > 1) {
      op.candidates = candidates_of(to, spec->rank);
    } else {
      op.chosen = choice_of(spec, p);
    }
    pass_record(p, op_latent_index(op));
  }
  pass_record(p, op_latent_absorb((latent_absorb_op){
                     layer_of(self, p), part_columns(self->queries, queries, 0), self->key_up,
                     (operand *)(to.all + spec->rank * to.rank_bytes)}));
}

// Returns every rank's results for this rank's heads.
static const void *attend(const latent_block *self, pass *p, offers from) {
  const latent_spec *spec = &self->spec;
  latent_layer layer = layer_of(self, p);
  chosen_tokens chosen = choice_of(spec, p);
  if (spec->ranks > 1) rank_comm_all_gather(p, from.all, from.rank_bytes);
  if (spec->ranks > 1 && spec->indexer.heads) {
    pass_record(p, op_latent_choose(
                       (latent_choose_op){layer, candidates_of(from, 0), from.rank_bytes, chosen}));
  }
  size_t row_bytes =
      spec->head_places * latent_result_bytes(spec->latent_size, p->shared->operand_bytes);
  void *results = pass_scratch(p, spec->ranks * row_bytes);
  pass_record(p, op_latent_attend((latent_attend_op){layer, (const operand *)from.all,
                                                     from.rank_bytes, chosen, results}));
  if (spec->ranks == 1) return results;
  void *own = pass_scratch(p, spec->ranks * row_bytes);
  rank_comm_all_to_all(p, results, own, p->rows * row_bytes);
  return own;
}

static add_norm_branch run(const layer_block *base, pass *p) {
  const latent_block *self = (const latent_block *)base;
  offers offered = take_offers(&self->spec, p);
  offer_queries(self, p, pass_normalize(p, base->input_norm), offered);
  const void *results = attend(self, p, offered);
  operand *values = pass_operands(p, self->output->columns);
  pass_record(
      p, op_latent_expand((latent_expand_op){layer_of(self, p), results, self->value_up, values}));
  return pass_project_out(p, self->output, values);
}

status latent_check_fp8_cache(const model_description *model) {
  block_iterator at = {0};
  for (const layer_block *each; (each = next_block(model, &at));) {
    if (each->kind != &latent_kind) continue;
    return failure(STATUS_UNIMPLEMENTED,
                   "--kv fp8 is not supported with latent attention (MLA). Use --kv full");
  }
  return ok();
}

const block_kind latent_kind = {sizeof(latent_block), list_matrices, state, shard, run};
