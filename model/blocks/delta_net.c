#include "model/blocks/delta_net.h"

static block_matrices list_matrices(const layer_block *base) {
  const delta_net_block *self = (const delta_net_block *)base;
  const char *role = self->spec.mamba ? "Mamba" : "delta net";
  return (block_matrices){{{role, "recurrent input", .weights = self->input},
                           {role, "recurrent gates", .weights = self->gates},
                           {role, "recurrent output", .weights = self->output}}};
}

static state_spec state(const layer_block *base, size_t kv_item_bytes) {
  (void)kv_item_bytes;
  const delta_net_spec *spec = &((const delta_net_block *)base)->spec;
  size_t pieces = delta_record_of(spec->key_size, spec->value_size).pieces;
  return (state_spec){STATE_RECURRENT, .unit_bytes = spec->value_heads * pieces * PIECE_BYTES};
}

// With `tiled_output` a key head's results are not adjacent, so no range of the output's columns
// would be one rank's.
static bool heads_divide(const delta_net_block *self, int ranks) {
  const delta_net_spec *spec = &self->spec;
  int width = delta_group(spec) * spec->value_size, unit = slice_column_unit(self->output);
  for (int rank = 0; rank < ranks; rank++) {
    index_range keys = deal_range(spec->key_heads, 1, rank, ranks);
    if (!keys.count || keys.first * width % unit) return false;
  }
  return !spec->tiled_output;
}

// Ranks take whole key heads, with their value heads.
static void shard(layer_block *base, sharder *cutter) {
  delta_net_block *self = (delta_net_block *)base;
  delta_net_spec *spec = &self->spec;
  base->split = heads_divide(self, cutter->ranks);
  index_range keys = {0};
  if (base->split) keys = deal_range(spec->key_heads, 1, cutter->rank, cutter->ranks);
  index_range values = scale_range(keys, delta_group(spec));
  index_range results = scale_range(values, spec->value_size);
  sharder_cut(cutter, &self->input,
              (slice_bounds){.rows = {scale_range(keys, delta_key_head_width(spec)), results}});
  sharder_cut(cutter, &self->gates, (slice_bounds){.rows = {values, values}});
  sharder_cut(cutter, &self->output, (slice_bounds){.columns = results});
  if (!base->split) return;
  sharder_cut_vector(cutter, &spec->convolution,
                     scale_range(values, spec->convolution->length / spec->value_heads));
  sharder_cut_vector(cutter, &spec->decay_rate, values);
  sharder_cut_vector(cutter, &spec->decay_bias, values);
  sharder_cut_vector(cutter, &spec->skip, values);
  sharder_cut_vector(cutter, &spec->norm, results);
  spec->key_heads = keys.count;
  spec->value_heads = values.count;
}

static add_norm_branch run(const layer_block *base, pass *p) {
  const delta_net_block *self = (const delta_net_block *)base;
  const operand *input = pass_normalize(p, base->input_norm);
  const float *projections = pass_multiply(p, self->input, input);
  const float *gates = pass_multiply(p, self->gates, input);
  operand *results = pass_operands(p, self->output->columns);
  pass_record(p, op_delta_net((delta_net_op){
                     .batch = p->work,
                     .spec = &self->spec,
                     .epsilon = p->model->epsilon,
                     .projections = projections,
                     .gates = gates,
                     .states = p->shared->pieces,
                     .first_piece = p->shared->states[base->state].first_piece,
                     .output = results,
                 }));
  return pass_project_out(p, self->output, results);
}

const block_kind delta_net_kind = {sizeof(delta_net_block), list_matrices, state, shard, run};
